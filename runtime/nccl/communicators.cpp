#include "nccl/communicators.hpp"

#include <c10/core/DeviceGuard.h>

#include <cstring>
#include <future>

#include "ir/text.hpp"

namespace regraft::impl::runtime {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod{20};
/// A call that takes longer than this after a failure is stuck.
constexpr std::chrono::milliseconds kGrace{500};

ncclResult_t state_of(ncclComm_t communicator) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(communicator, &state);
  return asked == ncclSuccess ? state : asked;
}

std::string explained(ncclResult_t status) {
  return concat(ncclGetErrorString(status), " (", ncclGetLastError(nullptr), ")");
}

}  // namespace

Communicators::Communicators(c10::Device device, std::chrono::milliseconds timeout)
    : device_(device),
      timeout_(timeout),
      watchdog_([this](const std::stop_token& stop) { watch(stop); }) {}

/// Destroying would wait for the peers, which may be gone. An abort after the last operation is
/// safe.
Communicators::~Communicators() {
  watchdog_ = {};
  while (trouble().empty() && !unfinished_.empty()) std::this_thread::sleep_for(kWatchPeriod);
  abort("closed");
}

/// Nothing can interrupt this call, so at the timeout its thread is left behind.
ncclComm_t Communicators::join(const NcclGroup& group) {
  ncclUniqueId id;
  TORCH_CHECK(group.id.size() == sizeof id, "this is not an id from nccl_unique_id");
  std::memcpy(&id, group.id.data(), sizeof id);
  std::packaged_task<ncclComm_t()> joining([id, group, device = device_] {
    c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
    ncclComm_t made = nullptr;
    const ncclResult_t status = ncclCommInitRank(&made, group.size, id, group.rank);
    TORCH_CHECK_WITH(DistBackendError, status == ncclSuccess,
                     "joining NCCL failed: ", explained(status));
    return made;
  });
  auto joined = joining.get_future();
  std::thread(std::move(joining)).detach();
  TORCH_CHECK_WITH(DistBackendError, joined.wait_for(timeout_) == std::future_status::ready,
                   "not all ranks joined NCCL within ", timeout_.count(), " ms");
  const std::scoped_lock alone(state_);
  return communicators_.emplace_back(joined.get());
}

void Communicators::enqueue(ncclComm_t communicator, const char* what, const Calls& calls) {
  const c10::DeviceGuard guard(device_);
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  const std::scoped_lock calling(calls_);
  std::unique_lock state(state_);
  TORCH_CHECK_WITH(DistBackendError, failure_.empty(), failure_);
  if (!unfinished_.empty() && unfinished_.back().communicator != communicator)
    unfinished_.back().end.block(stream);
  unfinished_.push_back({what, communicator, c10::Event(device_.type()), Clock::now() + timeout_});
  state.unlock();
  ncclGroupStart();
  const ncclResult_t called =
      calls(communicator, static_cast<cudaStream_t>(stream.native_handle()));
  const ncclResult_t ended = ncclGroupEnd();
  state.lock();
  if (const ncclResult_t status = called == ncclSuccess ? ended : called; status != ncclSuccess)
    abort(concat(what, " failed: ", explained(status)));
  TORCH_CHECK_WITH(DistBackendError, failure_.empty(), failure_);
  unfinished_.back().end.record(stream);
}

void Communicators::throw_if_aborted() {
  const std::scoped_lock alone(state_);
  TORCH_CHECK_WITH(DistBackendError, failure_.empty(), failure_);
}

std::string Communicators::trouble() try {
  const auto ended = [](const c10::Event& end) {
    return end.was_marked_for_recording() && end.query();
  };
  while (!unfinished_.empty() && ended(unfinished_.front().end)) unfinished_.pop_front();
  if (unfinished_.empty()) return {};
  const Operation& oldest = unfinished_.front();
  if (const ncclResult_t state = state_of(oldest.communicator); state != ncclSuccess)
    return concat(oldest.what, " failed: ", explained(state));
  if (Clock::now() <= oldest.deadline) return {};
  return concat(oldest.what, " did not end within ", timeout_.count(), " ms");
} catch (const c10::Error& error) {
  return concat("the GPU failed: ", error.what_without_backtrace());
}

void Communicators::abort(const std::string& reason) {
  if (!failure_.empty()) return;
  failure_ = "NCCL was aborted, as " + reason;
  if (communicators_.empty()) return;
  ncclGroupStart();
  for (ncclComm_t communicator : communicators_) ncclCommAbort(communicator);
  ncclGroupEnd();
  unfinished_.clear();
}

void Communicators::watch(const std::stop_token& stop) {
  // A new thread is on the first GPU, where its calls would make a context.
  c10::impl::VirtualGuardImpl(device_.type()).setDevice(device_);
  for (; !stop.stop_requested(); std::this_thread::sleep_for(kWatchPeriod)) {
    std::unique_lock state(state_);
    const std::string reason = trouble();
    if (reason.empty()) continue;
    state.unlock();
    const std::unique_lock unless_stuck(calls_, kGrace);
    state.lock();
    abort(reason);
  }
}

}  // namespace regraft::impl::runtime
