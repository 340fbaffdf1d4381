#include "kernels/composed.hpp"

#include <ATen/ops/mm.h>
#include <ATen/ops/mul.h>

#include <algorithm>
#include <vector>

namespace regraft::impl::kernels {
namespace {

using at::Tensor;
using Index = std::int64_t;

/// From 0, where the first group starts, to where the last one ends. They count as a slice's do.
std::vector<Index> group_bounds(const Tensor& ends) {
  TORCH_CHECK(ends.dim() == 1 && at::isIntegralType(ends.scalar_type(), false),
              "the ends of the groups must be a vector of integers");
  const Tensor own = ends.to(at::kCPU, at::kLong).contiguous();
  std::vector<Index> bounds(ends.numel() + 1);
  std::copy_n(own.const_data_ptr<Index>(), own.numel(), bounds.begin() + 1);
  return bounds;
}

void check_scan(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.dim() > 0,
              "a linear scan takes tensors of one shape and dtype, with dimensions");
}

}  // namespace

Tensor grouped_mm(const Tensor& x, const Tensor& weights, const Tensor& ends) {
  TORCH_CHECK(x.dim() == 2 && weights.dim() == 3 && weights.size(0) == ends.numel(),
              "grouped_mm takes a matrix, and another for each group");
  const std::vector<Index> bounds = group_bounds(ends);
  Tensor out = x.new_empty({x.size(0), weights.size(2)});
  out.slice(0, std::ranges::is_sorted(bounds) ? bounds.back() : 0).zero_();
  for (Index i = 0; i < weights.size(0); ++i) {
    Tensor rows = out.slice(0, bounds[i], bounds[i + 1]);
    at::mm_out(rows, x.slice(0, bounds[i], bounds[i + 1]), weights[i]);
  }
  return out;
}

Tensor grouped_outer(const Tensor& a, const Tensor& b, const Tensor& ends, double scale) {
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(0) == b.size(0),
              "grouped_outer takes two matrices with the same rows");
  const std::vector<Index> bounds = group_bounds(ends);
  Tensor out = a.new_empty({ends.numel(), a.size(1), b.size(1)});
  for (Index i = 0; i < ends.numel(); ++i) {
    out[i].addmm_(a.slice(0, bounds[i], bounds[i + 1]).t(), b.slice(0, bounds[i], bounds[i + 1]),
                  /*beta=*/0, /*alpha=*/scale);
  }
  return out;
}

Tensor linear_scan(const Tensor& a, const Tensor& b, Index dim) {
  check_scan(a, b);
  Tensor h = b.clone(at::MemoryFormat::Contiguous);
  for (Index i = 1; i < h.size(dim); ++i)
    h.select(dim, i).addcmul_(a.select(dim, i), h.select(dim, i - 1));
  return h;
}

std::tuple<Tensor, Tensor> linear_scan_backward(const Tensor& dh, const Tensor& a, const Tensor& h,
                                                Index dim) {
  check_scan(a, h);
  check_scan(a, dh);
  const Tensor db = dh.clone(at::MemoryFormat::Contiguous);
  for (Index i = db.size(dim) - 1; i > 0; --i)
    db.select(dim, i - 1).addcmul_(a.select(dim, i).conj(), db.select(dim, i));
  const Tensor da = a.new_zeros(a.sizes());
  Tensor later = da.slice(dim, 1);
  at::mul_out(later, db.slice(dim, 1), h.slice(dim, 0, -1).conj());
  return {da, db};
}

}  // namespace regraft::impl::kernels
