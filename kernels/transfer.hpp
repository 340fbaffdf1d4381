// What collectives do to their buffers. Dtypes that the kernels do not take go through PyTorch's
// operators, with the same result.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace regraft::impl::kernels {

/// How many elements of each tensor each of so many parts takes, where it is split by rows and the
/// last parts are padded.
std::vector<std::int64_t> part_sizes(at::TensorList tensors, std::int64_t parts);
/// Their sum.
std::int64_t packed_width(at::TensorList tensors, std::int64_t parts);

/// `buffer` is a contiguous matrix. Its row i takes part i of each tensor in turn, scaled, in its
/// own dtype and with zeros for padding. The tensors have one dtype.
void pack(const at::Tensor& buffer, at::TensorList tensors, double scale = 1);
/// The reverse, into contiguous tensors. Each took `sizes` elements of a row.
void unpack(at::TensorList tensors, at::IntArrayRef sizes, const at::Tensor& buffer,
            double scale = 1);

/// Adds up the parts, which are flat and of one dtype, and divides. `out` may be the first of them.
void sum(const at::Tensor& out, at::TensorList parts, std::int64_t divisor);

}  // namespace regraft::impl::kernels
