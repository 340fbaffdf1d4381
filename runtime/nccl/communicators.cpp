#include "runtime/nccl/communicators.hpp"

#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "ir/text.hpp"

namespace regraft::impl::runtime {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod{20};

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
  for (inspect(); failure_.empty() && !unfinished_.empty(); inspect())
    std::this_thread::sleep_for(kWatchPeriod);
  abort("closed");
}

ncclComm_t Communicators::join(const NcclGroup& group) {
  ncclUniqueId id;
  TORCH_CHECK(group.id.size() == sizeof id, "this is not an id from nccl_unique_id");
  std::memcpy(&id, group.id.data(), sizeof id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const c10::DeviceGuard guard(device_);
  const std::scoped_lock alone(mutex_);
  ncclComm_t communicator = nullptr;
  const ncclResult_t status =
      ncclCommInitRankConfig(&communicator, group.size, id, group.rank, &config);
  if (communicator != nullptr) communicators_.push_back(communicator);
  settle(communicator, "joining", status == ncclSuccess ? ncclInProgress : status);
  return communicator;
}

void Communicators::enqueue(ncclComm_t communicator, const char* what, const Calls& calls) {
  const c10::DeviceGuard guard(device_);
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  const std::scoped_lock alone(mutex_);
  TORCH_CHECK_WITH(DistBackendError, failure_.empty(), failure_);
  if (!unfinished_.empty() && unfinished_.back().communicator != communicator)
    unfinished_.back().end.block(stream);
  settle(communicator, what, ncclGroupStart());
  const ncclResult_t called =
      calls(communicator, static_cast<cudaStream_t>(stream.native_handle()));
  const ncclResult_t ended = ncclGroupEnd();
  settle(communicator, what, called == ncclSuccess || called == ncclInProgress ? ended : called);
  unfinished_.push_back({what, communicator, c10::Event(device_.type()), Clock::now() + timeout_});
  unfinished_.back().end.record(stream);
}

void Communicators::throw_if_aborted() {
  const std::scoped_lock alone(mutex_);
  TORCH_CHECK_WITH(DistBackendError, failure_.empty(), failure_);
}

void Communicators::settle(ncclComm_t communicator, const char* what, ncclResult_t status) {
  const auto deadline = Clock::now() + timeout_;
  while (status == ncclInProgress && Clock::now() < deadline) {
    std::this_thread::yield();
    status = state_of(communicator);
  }
  if (status == ncclSuccess) return;
  abort(status == ncclInProgress ? concat(what, " did not start within ", timeout_.count(), " ms")
                                 : concat(what, " failed: ", explained(status)));
  TORCH_CHECK_WITH(DistBackendError, false, failure_);
}

void Communicators::inspect() try {
  while (!unfinished_.empty() && unfinished_.front().end.query()) unfinished_.pop_front();
  if (unfinished_.empty()) return;
  const Operation& oldest = unfinished_.front();
  if (const ncclResult_t state = state_of(oldest.communicator); state != ncclSuccess) {
    abort(concat(oldest.what, " failed: ", explained(state)));
  } else if (Clock::now() > oldest.deadline) {
    abort(concat(oldest.what, " did not end within ", timeout_.count(), " ms"));
  }
} catch (const c10::Error& error) {
  abort(concat("the GPU failed: ", error.what_without_backtrace()));
}

void Communicators::abort(const std::string& reason) {
  if (failure_.empty()) failure_ = "NCCL was aborted, as " + reason;
  for (ncclComm_t communicator : std::exchange(communicators_, {})) ncclCommAbort(communicator);
  unfinished_.clear();
}

void Communicators::watch(const std::stop_token& stop) {
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  while (!never.wait_for(lock, stop, kWatchPeriod, [&stop] { return stop.stop_requested(); }))
    inspect();
}

}  // namespace regraft::impl::runtime
