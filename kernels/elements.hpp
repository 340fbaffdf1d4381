// The number formats that the kernels store. All arithmetic is in float.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define REGRAFT_INLINE __device__ __forceinline__
#else
#define REGRAFT_INLINE [[gnu::always_inline]] inline
#endif

namespace regraft::impl::kernels {

/// Only GPUs take `f16`.
enum class Element : std::uint8_t { f32, bf16, f16 };

/// The upper half of a float.
enum class Bfloat16 : std::uint16_t {};

template <class To, class From>
REGRAFT_INLINE To reinterpreted(From bits) {
  To same;
  memcpy(&same, &bits, sizeof(To));
  return same;
}

REGRAFT_INLINE float load(float x) { return x; }
REGRAFT_INLINE void store(float& to, float x) { to = x; }

REGRAFT_INLINE float load(Bfloat16 x) {
  return reinterpreted<float>(static_cast<std::uint32_t>(x) << 16U);
}

/// Rounds to the nearest, and to even on a tie.
REGRAFT_INLINE void store(Bfloat16& to, float x) {
#ifdef __CUDACC__
  to = static_cast<Bfloat16>(__bfloat16_as_ushort(__float2bfloat16_rn(x)));
#else
  constexpr std::uint32_t kInfinity = 0x7f800000;
  constexpr std::uint32_t kQuietNan = 0x7fc0;
  const auto bits = reinterpreted<std::uint32_t>(x);
  const std::uint32_t rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
  to = static_cast<Bfloat16>((bits & 0x7fffffffU) > kInfinity ? kQuietNan : rounded);
#endif
}

#ifdef __CUDACC__
REGRAFT_INLINE float load(__half x) { return __half2float(x); }
REGRAFT_INLINE void store(__half& to, float x) { to = __float2half_rn(x); }
#endif

/// Calls `body` with a number of the element's C++ type.
template <class Body>
REGRAFT_INLINE void with_type(Element element, const Body& body) {
  if (element == Element::f32) body(float());
  if (element == Element::bf16) body(Bfloat16());
#ifdef __CUDACC__
  if (element == Element::f16) body(__half());
#endif
}

}  // namespace regraft::impl::kernels
