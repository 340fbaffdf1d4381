#include "executor/node_timer.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <ctime>

namespace regraft::impl::runtime {

void NodeTimer::start(bool waits) {
  synchronize();
  waits_ = waits;
  started_ = now();
}

void NodeTimer::stop(std::size_t position) {
  if (!waits_) synchronize();
  if (position >= seconds_.size()) seconds_.resize(position + 1);
  seconds_[position] += now() - started_;
}

void NodeTimer::synchronize() const {
  if (device_.is_cpu()) return;
  const c10::impl::VirtualGuardImpl device(device_.type());
  device.synchronizeStream(device.getStream(device_));
}

double NodeTimer::now() const {
  timespec time{};
  clock_gettime(waits_ ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + (1e-9 * static_cast<double>(time.tv_nsec));
}

}  // namespace regraft::impl::runtime
