// The NCCL communicators of one GPU, and the thread that watches them. With NCCL:
//
// - One thread at a time may use a communicator. Only an abort may come from another, to free a
//   call that is stuck.
// - A communicator that does not block starts a thread for each call, so these block.
// - Work is enqueued at the end of its group, which must be ended after an error too.
// - Operations of one communicator run in the order of their calls, on whatever streams. Those of
//   several can deadlock unless the streams order them alike on all ranks, so an event does.
// - After an error an operation may never end, and only polling tells.
// - An abort waits for the device, and so for the other communicators. All abort in one group.
#pragma once

#include <c10/core/Event.h>
#include <nccl.h>

#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "nccl/transport.hpp"

namespace regraft::impl::runtime {

class Communicators {
 public:
  using Calls = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;

  Communicators(c10::Device device, std::chrono::milliseconds timeout);
  ~Communicators();

  ncclComm_t join(const NcclGroup& group);
  /// Makes the calls as one group, and returns when that is on the current stream.
  void enqueue(ncclComm_t communicator, const char* what, const Calls& calls);
  void throw_if_aborted();

 private:
  using Clock = std::chrono::steady_clock;
  struct Operation {
    const char* what;
    ncclComm_t communicator;
    /// Recorded once the call has returned.
    c10::Event end;
    Clock::time_point deadline;
  };

  // These need `state_`.
  /// Why the communicators must be aborted, or nothing.
  std::string trouble();
  void abort(const std::string& reason);

  void watch(const std::stop_token& stop);

  c10::Device device_;
  std::chrono::milliseconds timeout_;
  /// The first is held through each call of NCCL, which may take long, and the second never is.
  std::timed_mutex calls_;
  std::mutex state_;
  std::vector<ncclComm_t> communicators_;
  std::deque<Operation> unfinished_;
  std::string failure_;
  std::jthread watchdog_;
};

}  // namespace regraft::impl::runtime
