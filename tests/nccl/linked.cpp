// A program without Python that uses the real NCCL on one GPU. Without a GPU it shows only that
// every CUDA and NCCL source links, and ends with the status of a skipped test.
#include <ATen/Context.h>
#include <ATen/ops/arange.h>

#include <iostream>

#include "executor/program.hpp"
#include "nccl/transport.hpp"
#include "support/fixtures.hpp"

int main() {
  using namespace regraft::impl;
  constexpr int kSkipped = 77;
  if (!at::hasCUDA()) {
    std::cout << "needs a GPU\n";
    return kSkipped;
  }
  const c10::Device gpu("cuda:0");
  const Module module = testing::read(testing::graph_file(R"(
    %x = input : f32[4]
    %g = comm.all_gather(%x, world=1, rows=4) : f32[4]
    %full = comm.wait(%g) : f32[4]
    %y = regraft.swiglu(%full, %full) : f32[4]
    %r = comm.reduce_scatter(%y, world=1) : f32[4]
    %sum = comm.wait(%r) : f32[4]
    return %sum)"));
  runtime::CommContext comm{runtime::nccl_transports({{"all", {runtime::nccl_unique_id(), 1, 0}}},
                                                     gpu, std::chrono::minutes(1))};
  const at::Tensor x = at::arange(4, at::dtype(at::kFloat).device(gpu));
  const runtime::Program program(module, module.graphs[0], {.device = gpu});
  return program.forward({x}, comm)[0].toTensor().allclose(x.sigmoid().mul(x).mul(x)) ? 0 : 1;
}
