#include "kernels/transfer.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linspace.h>

#include <limits>

#undef CHECK  // LibTorch's
#include "support/catch.hpp"

namespace regraft::impl::kernels {
namespace {

at::Tensor numbers(std::int64_t rows, std::int64_t columns) {
  return at::linspace(-3, 7, rows * columns).sin().view({rows, columns});
}

}  // namespace

TEST_CASE("packing pads each tensor's rows, and unpacking undoes it") {
  const auto dtype = GENERATE(at::kFloat, at::kBFloat16, at::kDouble);
  const std::vector tensors{numbers(7, 5), numbers(33, 1).t(), numbers(0, 4), numbers(3, 1025)};
  std::vector<at::Tensor> parts;
  std::vector<at::Tensor> targets;
  std::vector<std::int64_t> sizes;
  for (const at::Tensor& tensor : tensors) {
    sizes.push_back(packed_width(tensor, 3));
    parts.push_back(at::constant_pad_nd(tensor.flatten(), {0, (3 * sizes.back()) - tensor.numel()})
                        .view({3, sizes.back()}));
    targets.push_back(at::empty(tensor.sizes()));
  }
  const at::Tensor expected = at::cat(parts, 1).to(dtype);
  const at::Tensor buffer = expected.new_full(expected.sizes(), -1);
  pack(buffer, tensors);
  CHECK(buffer.equal(expected));
  unpack(targets, sizes, buffer);
  for (std::size_t i = 0; i < tensors.size(); ++i)
    CHECK(targets[i].equal(tensors[i].to(dtype).to(at::kFloat)));
}

TEST_CASE("the cast to bf16 rounds to even, and keeps infinities and NaN") {
  using Limits = std::numeric_limits<float>;
  std::vector values{1.00390625F,         1.01171875F,          Limits::max(),
                     -Limits::infinity(), Limits::denorm_min(), Limits::quiet_NaN()};
  const at::Tensor wide = at::empty({std::ssize(values)});
  std::ranges::copy(values, wide.data_ptr<float>());
  const at::Tensor narrow = at::empty({1, wide.numel()}, at::kBFloat16);
  pack(narrow, wide);
  CHECK(narrow[0].allclose(wide.to(at::kBFloat16), 0, 0, true));
}

TEST_CASE("a sum is rounded once, also in place") {
  const auto [from, to] =
      GENERATE(table<at::ScalarType, at::ScalarType>({{at::kFloat, at::kFloat},
                                                      {at::kBFloat16, at::kFloat},
                                                      {at::kBFloat16, at::kBFloat16},
                                                      {at::kDouble, at::kDouble}}));
  const std::vector parts = numbers(3, 2051).to(from).unbind();
  const at::ScalarType wide = c10::promoteTypes(from, at::kFloat);
  const at::Tensor expected = parts[0].to(wide).add(parts[1]).add(parts[2]).div(3).to(to);
  const at::Tensor out = from == to ? parts[0] : at::empty({2051}, to);
  sum(out, parts, 3);
  CHECK(out.equal(expected));
}

}  // namespace regraft::impl::kernels
