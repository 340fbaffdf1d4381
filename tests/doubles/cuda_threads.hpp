// As much of CUDA as gpu.cu uses, with a CPU thread for each of a block's threads. Blocks run one
// after another, so a static variable serves as shared memory.
#pragma once

#include <algorithm>
#include <array>
#include <barrier>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#include "kernels/elements.hpp"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

using __half = regraft::impl::kernels::Bfloat16;
using cudaStream_t = void*;
enum cudaError_t : bool { cudaSuccess };
inline const char* cudaGetErrorString(cudaError_t /*status*/) { return ""; }

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct dim3 {
  unsigned x = 1, y = 1;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 gridDim, blockDim;
inline thread_local dim3 blockIdx, threadIdx;

namespace cuda_threads {

inline constexpr unsigned kWarp = 32;

struct Block {
  explicit Block(unsigned threads) : all(threads), slots(threads) {
    for (unsigned first = 0; first < threads; first += group_size())
      groups.emplace_back(group_size());
  }
  /// The threads that may meet within a warp are those of one line.
  static unsigned group_size() { return std::min(blockDim.x, kWarp); }

  std::barrier<> all;
  std::deque<std::barrier<>> groups;
  std::vector<float> slots;
};

inline Block* block = nullptr;
inline unsigned own_number() { return (threadIdx.y * blockDim.x) + threadIdx.x; }

}  // namespace cuda_threads

inline void __trap() { std::abort(); }
inline void __syncthreads() { cuda_threads::block->all.arrive_and_wait(); }

inline void __syncwarp(unsigned mask) {
  using namespace cuda_threads;
  const unsigned size = Block::group_size();
  const unsigned group = own_number() / size;
  if (mask != (~0U >> (kWarp - size)) << (group * size % kWarp)) __trap();
  block->groups[group].arrive_and_wait();
}

inline float __shfl_xor_sync(unsigned mask, float own, unsigned gap) {
  using namespace cuda_threads;
  block->slots[own_number()] = own;
  __syncwarp(mask);
  const float other = block->slots[own_number() ^ gap];
  __syncwarp(mask);
  return other;
}

cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, auto* kernel,
                               const auto&... arguments) {
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  cuda_threads::Block block(blockDim.x * blockDim.y);
  cuda_threads::block = &block;
  std::vector<std::jthread> threads;
  threads.reserve(block.slots.size());
  for (unsigned number = 0; number < blockDim.x * blockDim.y; ++number) {
    threads.emplace_back([&, number] {
      threadIdx = {number % blockDim.x, number / blockDim.x};
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        kernel(arguments...);
        __syncthreads();
      }
    });
  }
  threads.clear();
  cuda_threads::block = nullptr;
  return cudaSuccess;
}
