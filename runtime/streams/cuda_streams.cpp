// CUDA's streams and events, through PyTorch's interface for any device. So they come from its
// pools, its operators follow them, and this file also links against a build without CUDA.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <map>
#include <mutex>
#include <vector>

#ifdef REGRAFT_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

#include "streams/streams.hpp"

namespace regraft::impl::runtime {
namespace {

/// The allocator keeps a pool for each stream, so each role keeps its stream of a device. Their
/// priority is high, as a transfer that queues behind compute stalls the other ranks too.
c10::Stream side_stream(c10::Device device, StreamRole role) {
  static std::mutex mutex;
  static std::map<std::pair<c10::DeviceIndex, StreamRole>, c10::Stream> streams;
  const std::scoped_lock alone(mutex);
  const std::pair key{device.index(), role};
  if (!streams.contains(key)) {
    streams.emplace(key,
                    c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(device, true));
  }
  return streams.at(key);
}

void run_in_range([[maybe_unused]] const char* label, const Task& task) {
#ifdef REGRAFT_CUDA
  if (label != nullptr) nvtxRangePushA(label);
  task();
  if (label != nullptr) nvtxRangePop();
#else
  task();
#endif
}

class CudaStreams final : public Streams {
 public:
  explicit CudaStreams(c10::Device device) {
    const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    compute_ = cuda.getStream(device.has_index() ? device : cuda.getDevice());
  }

  void launch(StreamRole role, const char* label, Task task) override {
    c10::OptionalStreamGuard guard;
    if (role != StreamRole::compute) guard.reset_stream(stream(role));
    run_in_range(label, task);
  }
  void record(StreamRole role) override { events_.emplace_back(c10::kCUDA).record(stream(role)); }
  void wait(StreamRole role, std::size_t event) override { events_.at(event).block(stream(role)); }
  void block(std::size_t event) override { events_.at(event).synchronize(); }
  bool on_gpu() const override { return true; }

 private:
  c10::Stream stream(StreamRole role) const {
    return role == StreamRole::compute ? *compute_ : side_stream(compute_->device(), role);
  }

  std::optional<c10::Stream> compute_;
  /// CUDA lets an event be destroyed while a stream still has to reach it or waits for it.
  std::vector<c10::Event> events_;
};

}  // namespace

std::unique_ptr<Streams> cuda_streams(c10::Device device) {
  return std::make_unique<CudaStreams>(device);
}

}  // namespace regraft::impl::runtime
