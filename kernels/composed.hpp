// Operators that are loops over PyTorch's own, whose count depends on the data or on the length.
// A traced graph cannot hold such a loop.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <tuple>

namespace regraft::impl::kernels {

/// `x[start:end] @ weights[i]` for each group of rows. Rows after the last group are zero.
at::Tensor grouped_mm(const at::Tensor& x, const at::Tensor& weights, const at::Tensor& ends);

/// `scale * a[start:end].T @ b[start:end]` for each group of rows, stacked.
at::Tensor grouped_outer(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends,
                         double scale);

/// `h[i] = a[i] * h[i - 1] + b[i]` along a dimension, from `h[0] = b[0]`.
at::Tensor linear_scan(const at::Tensor& a, const at::Tensor& b, std::int64_t dim);

/// The gradients of `a` and `b`.
std::tuple<at::Tensor, at::Tensor> linear_scan_backward(const at::Tensor& dh, const at::Tensor& a,
                                                        const at::Tensor& h, std::int64_t dim);

}  // namespace regraft::impl::kernels
