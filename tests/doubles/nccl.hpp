// A recording double for NCCL, which is linked in the library's place. It moves no data.
#pragma once

#include <nccl.h>

#include <atomic>
#include <string>
#include <vector>

namespace regraft::impl::testing {

struct RecordingNccl {
  /// Polls that find nothing new are left out.
  std::vector<std::string>* log = nullptr;
  /// How many polls find a call still in progress.
  int slowness = 0;
  ncclResult_t collective_result = ncclSuccess;
  std::atomic<ncclResult_t> asynchronous_error = ncclSuccess;
  std::atomic<int> aborts = 0;

  int communicators = 0, polls_left = 0;
};

/// The one that NCCL's functions go to.
inline RecordingNccl* nccl_double = nullptr;

}  // namespace regraft::impl::testing
