// Runs tasks on a GPU. A team is one line of a block's threads: part of a warp for a short row, and
// the whole block for a long one. A thread moves neighbouring elements 16 bytes at a time.
#include <algorithm>
#include <bit>
#include <type_traits>

#include "kernels/tasks.hpp"

namespace regraft::impl::kernels {
namespace {

constexpr unsigned kWarp = 32;
constexpr int kMostThreads = 512;
constexpr int kVectorBytes = sizeof(uint4);

/// Neighbouring elements, which are moved as one where they fill vectors.
template <class T, int kCount>
struct alignas(kCount > 1 ? kVectorBytes : alignof(T)) Run {
  T at[kCount];
};

template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

/// How many elements of the narrowest of these types fill a vector.
template <class... T>
constexpr int kRunLength = kVectorBytes / ((false || ... || (sizeof(T) == 2)) ? 2 : 4);

template <class T>
REGRAFT_INLINE int misalignment(const T* row, Index i) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(row + i) % kVectorBytes);
}
template <class T>
REGRAFT_INLINE int misalignment(Pair<T*> rows, Index i) {
  return misalignment(rows.first, i) | misalignment(rows.second, i);
}

/// The compiler keeps a `uint4` whole, and would take a `Run` apart.
template <class T, int kCount>
using Bits = std::conditional_t<kCount == 1, T,
                                Run<uint4, sizeof(T) * kCount / kVectorBytes + (kCount == 1)>>;

template <int kCount, class T>
REGRAFT_INLINE Run<T, kCount> read(const T* from) {
  const Bits<T, kCount> bits = *reinterpret_cast<const Bits<T, kCount>*>(from);
  return reinterpreted<Run<T, kCount>>(bits);
}

template <class T, int kCount>
REGRAFT_INLINE void write(T* row, Index i, const Run<float, kCount>& values) {
  Run<T, kCount> run;
#pragma unroll
  for (int k = 0; k < kCount; ++k) store(run.at[k], values.at[k]);
  *reinterpret_cast<Bits<T, kCount>*>(row + i) = reinterpreted<Bits<T, kCount>>(run);
}

template <int kCount, class F, class... T>
REGRAFT_INLINE auto apply(const F& f, const Run<T, kCount>&... runs) {
  Run<decltype(f(load(runs.at[0])...)), kCount> results;
#pragma unroll
  for (int k = 0; k < kCount; ++k) results.at[k] = f(load(runs.at[k])...);
  return results;
}

template <class T, int kCount>
REGRAFT_INLINE void write(Pair<T*> rows, Index i, const Run<Pair<float>, kCount>& values) {
  Run<float, kCount> first, second;
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    first.at[k] = values.at[k].first;
    second.at[k] = values.at[k].second;
  }
  write(rows.first, i, first);
  write(rows.second, i, second);
}

template <class T>
REGRAFT_INLINE const T* leading(const T* row) {
  return row;
}
template <class T>
REGRAFT_INLINE const T* leading(Pair<T*> rows) {
  return rows.first;
}

struct Threads {
  template <class Out, class F, class... T>
  REGRAFT_INLINE static void map(Index count, Out out, const F& f, const T*... in) {
    const auto body = [&](auto length, Index i) {
      constexpr int kCount = decltype(length)::value;
      write(out, i, apply<kCount>(f, read<kCount>(in + i)...));
    };
    each_run(count, body, out, in...);
    blockDim.x > kWarp ? __syncthreads() : __syncwarp(members());
  }
  template <class F, class... T>
  REGRAFT_INLINE static float sum(Index count, const F& f, const T*... in) {
    return reduce(count, 0, [](float a, float b) { return a + b; }, f, in...);
  }
  template <class T>
  REGRAFT_INLINE static float max(Index count, const T* in) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    return reduce(count, -INFINITY, larger, [](float x) { return x; }, in);
  }
  template <class Body>
  REGRAFT_INLINE static void once(const Body& body) {
    if (threadIdx.x == 0) body();
  }
  REGRAFT_INLINE static void require(bool condition) {
    if (!condition) __trap();
  }
  REGRAFT_INLINE static float exp(float x) { return expf(x); }
  /// A tile is long enough for its team to be the whole block.
  REGRAFT_INLINE static float* tile() {
    alignas(kVectorBytes) __shared__ float room[kTile];
    return room;
  }

  /// The runs start where the rows are aligned. The elements around them go singly, and so do all
  /// where the rows are not aligned alike.
  template <class Body, class First, class... T>
  REGRAFT_INLINE static void each_run(Index count, const Body& body, First first,
                                      const T*... others) {
    constexpr int kLength = kRunLength<decltype(*leading(first)), T...>;
    const int gap = (kVectorBytes - misalignment(leading(first), 0)) % kVectorBytes;
    const Index head = least(count, gap / Index{sizeof *leading(first)});
    const bool aligned = (misalignment(first, head) | ... | misalignment(others, head)) == 0;
    const Index runs = aligned ? (count - head) / kLength : 0;
    for (Index run = threadIdx.x; run < runs; run += blockDim.x)
      body(Count<kLength>(), head + (run * kLength));
    for (Index i = threadIdx.x; i < count - (runs * kLength); i += blockDim.x)
      body(Count<1>(), i < head ? i : i + (runs * kLength));
  }

  /// The threads of this warp that are in this team.
  REGRAFT_INLINE static unsigned members() {
    return blockDim.x >= kWarp ? ~0U
                               : ((1U << blockDim.x) - 1) << (threadIdx.y * blockDim.x % kWarp);
  }

  template <class Combine, class F, class T, class... Others>
  REGRAFT_INLINE static float reduce(Index count, float neutral, const Combine& combine, const F& f,
                                     const T* first, const Others*... others) {
    float own = neutral;
    const auto add = [&](auto length, Index i) {
      constexpr int kCount = decltype(length)::value;
      const auto terms = apply<kCount>(f, read<kCount>(first + i), read<kCount>(others + i)...);
#pragma unroll
      for (int k = 0; k < kCount; ++k) own = combine(own, terms.at[k]);
    };
    each_run(count, add, first, others...);
    for (unsigned gap = (blockDim.x < kWarp ? blockDim.x : kWarp) / 2; gap > 0; gap /= 2)
      own = combine(own, __shfl_xor_sync(members(), own, gap));
    if (blockDim.x <= kWarp) return own;
    __shared__ float of_warps[kMostThreads / kWarp];
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = own;
    __syncthreads();
    float all = neutral;
    for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) all = combine(all, of_warps[warp]);
    __syncthreads();
    return all;
  }
};

template <class T, class Job>
__global__ void __launch_bounds__(kMostThreads, 1)
    run_tasks(const __grid_constant__ Job job, Index tasks, Index width) {
  const Index teams = Index{gridDim.x} * blockDim.y;
  for (Index task = (Index{blockIdx.x} * blockDim.y) + threadIdx.y; task < tasks; task += teams)
    run_task<T>(Threads(), job, task, width);
}

template <class T, class Job>
cudaError_t enqueue(const Job& job, const Launch& launch, cudaStream_t stream) {
  static_assert(sizeof(Job) < 4000, "a kernel's arguments have 4 KiB");
  constexpr Index kMostBlocks = Index{1} << 20;
  constexpr unsigned kSharedBlock = 128;
  // A thread takes one run of a short row, and two or more of a long one.
  const Index runs = launch.width / kRunLength<T>;
  const Index wanted = std::clamp<Index>(runs > Index{kWarp} ? runs / 2 : runs, 1, kMostThreads);
  const unsigned threads = std::bit_ceil(static_cast<unsigned>(wanted));
  const dim3 block(threads, threads > kWarp ? 1 : kSharedBlock / threads);
  const Index blocks = std::min((launch.tasks + block.y - 1) / block.y, kMostBlocks);
  const cudaLaunchConfig_t config{
      .gridDim = {static_cast<unsigned>(blocks)}, .blockDim = block, .stream = stream};
  return cudaLaunchKernelEx(&config, &run_tasks<T, Job>, job, launch.tasks, launch.width);
}

}  // namespace

const char* run_on_gpu(const Launch& launch, void* stream) {
  const auto enqueue_typed = [&launch, on = static_cast<cudaStream_t>(stream)](const auto& job) {
    if (launch.element == Element::f32) return enqueue<float>(job, launch, on);
    if (launch.element == Element::bf16) return enqueue<Bfloat16>(job, launch, on);
    return enqueue<__half>(job, launch, on);
  };
  const cudaError_t status = std::visit(enqueue_typed, launch.job);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace regraft::impl::kernels
