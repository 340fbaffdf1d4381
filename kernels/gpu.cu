// Runs tasks on a GPU, each on one block of threads.
#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "kernels/tasks.hpp"

namespace regraft::impl::kernels {
namespace {

template <int kThreads>
struct Block {
  template <class Body>
  REGRAFT_INLINE static void each(Index count, const Body& body) {
    for (Index i = threadIdx.x; i < count; i += kThreads) body(i);
  }
  template <class Term>
  REGRAFT_INLINE static float sum(Index count, const Term& term) {
    return reduce(count, 0, term, [](float a, float b) { return a + b; });
  }
  template <class Term>
  REGRAFT_INLINE static float max(Index count, const Term& term) {
    return reduce(count, -INFINITY, term, [](float a, float b) { return fmaxf(a, b); });
  }
  template <class Body>
  REGRAFT_INLINE static void once(const Body& body) {
    if (threadIdx.x == 0) body();
  }
  REGRAFT_INLINE static void require(bool condition) {
    if (!condition) __trap();
  }
  REGRAFT_INLINE static float exp(float x) { return expf(x); }
  REGRAFT_INLINE static float* tile() {
    __shared__ float room[kTile];
    return room;
  }

  /// CUB gives the result to the first thread alone, and its storage needs a barrier before reuse.
  template <class Term, class Combine>
  REGRAFT_INLINE static float reduce(Index count, float own, const Term& term, Combine combine) {
    using Reduction = cub::BlockReduce<float, kThreads>;
    __shared__ typename Reduction::TempStorage storage;
    __shared__ float result;
    each(count, [&](Index i) { own = combine(own, term(i)); });
    const float all = Reduction(storage).Reduce(own, combine);
    once([&] { result = all; });
    __syncthreads();
    const float told = result;
    __syncthreads();
    return told;
  }
};

template <class T, int kThreads, class Job>
__global__ void __launch_bounds__(kThreads)
    run_tasks(const __grid_constant__ Job job, Index tasks, Index width) {
  for (Index task = blockIdx.x; task < tasks; task += gridDim.x)
    run_task<T>(Block<kThreads>(), job, task, width);
}

template <class T, class Job>
void enqueue(const Job& job, const Launch& launch, cudaStream_t stream) {
  static_assert(sizeof(Job) < 4000, "a kernel's arguments have 4 KiB");
  constexpr Index kMostBlocks = Index{1} << 20;
  constexpr int kFew = 64;
  constexpr int kMany = 512;
  const auto blocks = static_cast<unsigned>(std::min(launch.tasks, kMostBlocks));
  if (launch.width < 4 * kMany) {
    run_tasks<T, kFew><<<blocks, kFew, 0, stream>>>(job, launch.tasks, launch.width);
  } else {
    run_tasks<T, kMany><<<blocks, kMany, 0, stream>>>(job, launch.tasks, launch.width);
  }
}

}  // namespace

const char* run_on_gpu(const Launch& launch, void* stream) {
  const auto enqueue_typed = [&launch, on = static_cast<cudaStream_t>(stream)](const auto& job) {
    switch (launch.element) {
      case Element::f32: return enqueue<float>(job, launch, on);
      case Element::bf16: return enqueue<Bfloat16>(job, launch, on);
      case Element::f16: return enqueue<__half>(job, launch, on);
    }
  };
  std::visit(enqueue_typed, launch.job);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace regraft::impl::kernels
