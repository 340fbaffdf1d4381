#include "kernels/cpu_loops.hpp"

#include <algorithm>
#include <array>
#include <bit>

#ifdef __x86_64__
#define REGRAFT_VECTORISED [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define REGRAFT_VECTORISED
#endif

namespace regraft::kernels {
namespace {

float widened(float x) { return x; }
float widened(Bfloat16 x) { return std::bit_cast<float>(static_cast<std::uint32_t>(x) << 16U); }

void store(float& to, float x) { to = x; }
void store(Bfloat16& to, float x) {
  constexpr std::uint32_t kInfinity = 0x7f800000;
  constexpr std::uint32_t kQuietNan = 0x7fc0;
  const auto bits = std::bit_cast<std::uint32_t>(x);
  const std::uint32_t rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
  to = static_cast<Bfloat16>((bits & 0x7fffffffU) > kInfinity ? kQuietNan : rounded);
}

// These are inlined so that each of their callers' versions has a copy for its instruction set.

template <class To, class From>
[[gnu::always_inline]] inline void convert_all(To* to, const From* from, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) store(to[i], widened(from[i]));
}

/// One block at a time, so that the running sums stay in the cache and memory is read only once.
template <class To, class From>
[[gnu::always_inline]] inline void sum_all(To* out, std::span<const From* const> parts,
                                           std::size_t count, float divisor) {
  constexpr std::size_t kBlock = 1024;
  std::array<float, kBlock> sums{};
  for (std::size_t start = 0; start < count; start += kBlock) {
    const std::size_t length = std::min(kBlock, count - start);
    convert_all(sums.data(), parts[0] + start, length);
    for (const From* part : parts.subspan(1)) {
      for (std::size_t i = 0; i < length; ++i) sums[i] += widened(part[start + i]);
    }
    for (std::size_t i = 0; i < length; ++i) store(out[start + i], sums[i] / divisor);
  }
}

}  // namespace

REGRAFT_VECTORISED void convert(float* to, const Bfloat16* from, std::size_t count) {
  convert_all(to, from, count);
}

REGRAFT_VECTORISED void convert(Bfloat16* to, const float* from, std::size_t count) {
  convert_all(to, from, count);
}

REGRAFT_VECTORISED void sum(float* out, std::span<const float* const> parts, std::size_t count,
                            float divisor) {
  sum_all(out, parts, count, divisor);
}

REGRAFT_VECTORISED void sum(float* out, std::span<const Bfloat16* const> parts, std::size_t count,
                            float divisor) {
  sum_all(out, parts, count, divisor);
}

REGRAFT_VECTORISED void sum(Bfloat16* out, std::span<const Bfloat16* const> parts,
                            std::size_t count, float divisor) {
  sum_all(out, parts, count, divisor);
}

}  // namespace regraft::kernels
