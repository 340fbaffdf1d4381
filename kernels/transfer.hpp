// What collectives do to their buffers. On a CPU, floats and bfloat16s go through the loops of
// cpu_loops.hpp, and everything else through PyTorch's operators.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace regraft::kernels {

/// How many elements of the tensor each of so many parts takes, where it is split by rows and the
/// last parts are padded.
std::int64_t part_size(const at::Tensor& tensor, std::int64_t parts);

/// `buffer` is a contiguous matrix. Its row i takes part i of each tensor in turn, in its own dtype
/// and with zeros for padding.
void pack(const at::Tensor& buffer, at::TensorList tensors);
/// The reverse, into contiguous tensors. Each took `sizes` elements of a row.
void unpack(at::TensorList tensors, at::IntArrayRef sizes, const at::Tensor& buffer);

/// Adds up the parts, which are flat and of one dtype, and divides. `out` may be the first of them.
void sum(const at::Tensor& out, at::TensorList parts, std::int64_t divisor);

}  // namespace regraft::kernels
