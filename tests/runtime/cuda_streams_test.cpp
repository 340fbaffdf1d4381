// CUDA's streams against a recording double. The graph says that its tensors are on a GPU, but
// they are the CPU's.
#include <torch/library.h>

#include "../doubles/gpu.hpp"
#include "running.hpp"

namespace regraft::impl::testing {
namespace {

void note(const char* what) {
  const auto& gpu = dynamic_cast<const RecordingGpu&>(*c10::impl::getDeviceGuardImpl(c10::kCUDA));
  gpu.log.push_back(concat(what, " on ", gpu.place()));
}

TORCH_LIBRARY(placed, library) {
  library.def("kernel(Tensor x) -> ()", [](const at::Tensor& /*x*/) { note("kernel"); });
}

class NotingTransport final : public Transport {
  using Given = const at::Tensor&;
  int size() const override { return 1; }
  int rank() const override { return 0; }
  Completion all_gather(Given /*out*/, Given /*in*/) override { return start("gather"); }
  Completion reduce_scatter(Given /*out*/, Given /*in*/, int /*by*/) override { return start(""); }
  Completion all_reduce(Given /*in_place*/) override { return start("reduce"); }
  Completion all_to_all(Given /*out*/, Given /*in*/, Counts /*to*/, Counts /*from*/) override {
    return start("");
  }
  Completion send(Given /*in*/, int /*to*/) override { return start("send"); }
  Completion receive(Given /*out*/, int /*from*/) override { return start("receive"); }
  static Completion start(const char* what) {
    note(what);
    return [] { note("its end"); };
  }
};

}  // namespace

TEST_CASE("on a GPU each transfer has its stream and its events, and each node its device") {
  const RecordingGpu gpu;
  Run run(R"(
    %x = input : f32[2]@cuda:1
    %g = comm.all_gather(%x, world=1, rows=2) : f32[2]@cuda:1
    %r = comm.all_reduce(%x) : f32[2]@cuda:1
    placed.kernel(%x)
    %full = comm.wait(%g) : f32[2]@cuda:1
    %before = device.enter(0) : int
    placed.kernel(%full)
    device.restore(%before)
    %sum = comm.wait(%r) : f32[2]@cuda:1
    return %sum)",
          "op placed.kernel(Tensor x) -> ()\n");
  run.comm.groups["all"] = std::make_shared<NotingTransport>();
  run.forward({counting(2)});
  CHECK(gpu.log == Log{"record e0 on s0", "s1 waits for e0", "gather on s1 of cuda:1",
                       "its end on s1 of cuda:1", "record e1 on s1", "record e2 on s0",
                       "s2 waits for e2", "reduce on s2 of cuda:1", "its end on s2 of cuda:1",
                       "record e3 on s2", "kernel on s0 of cuda:1", "s0 waits for e1",
                       "kernel on s0 of cuda:0", "s0 waits for e3"});
  CHECK(gpu.place() == "s0 of cuda:0");
}

}  // namespace regraft::impl::testing
