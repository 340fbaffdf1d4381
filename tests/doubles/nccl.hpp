// A recording double for NCCL, which is linked in the library's place. It moves no data.
#pragma once

#include <nccl.h>

#include <atomic>
#include <string>
#include <vector>

namespace regraft::impl::testing {

struct RecordingNccl {
  std::vector<std::string>* log = nullptr;
  /// While this is set, a join or a group's end does not return. An abort clears it.
  std::atomic<bool> stuck = false;
  ncclResult_t collective_result = ncclSuccess;
  std::atomic<ncclResult_t> asynchronous_error = ncclSuccess;
  std::atomic<int> communicators = 0, aborts = 0;
  /// The GPU of the thread that last polled for errors.
  std::atomic<int> polled_on = -1;

  void release() {
    stuck = false;
    stuck.notify_all();
  }
};

/// The one that NCCL's functions go to.
inline RecordingNccl* nccl_double = nullptr;

}  // namespace regraft::impl::testing
