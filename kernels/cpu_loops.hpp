// Vectorised loops over floats and bfloat16s. The instruction set is chosen when they first run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace regraft::kernels {

/// The upper half of a float.
enum class Bfloat16 : std::uint16_t {};

/// Narrowing rounds to the nearest, and to even on a tie.
void convert(float* to, const Bfloat16* from, std::size_t count);
void convert(Bfloat16* to, const float* from, std::size_t count);

/// Adds the parts in their order and divides, all in float. `out` may be one of the parts.
void sum(float* out, std::span<const float* const> parts, std::size_t count, float divisor);
void sum(float* out, std::span<const Bfloat16* const> parts, std::size_t count, float divisor);
void sum(Bfloat16* out, std::span<const Bfloat16* const> parts, std::size_t count, float divisor);

}  // namespace regraft::kernels
