#include "analysis/shapes.hpp"

#include <algorithm>
#include <ranges>
#include <vector>

namespace regraft::impl {
namespace {

bool is_one(const Term& size) { return size == Term(1); }

/// Whether `a` is at least `b` while no symbol is 0. An empty tensor's strides are irrelevant.
bool at_least(const Size& a, const Size& b) {
  return (a - b).provably_nonnegative() || (b != Size(0) && a != Size(0) && mod(a, b) == Size(0));
}

/// The dimensions that have a say in the layout, outermost first, if their order is provable.
std::optional<std::vector<std::size_t>> dimension_order(const Strided& layout) {
  std::vector<std::size_t> order;
  for (std::size_t d = 0; d < layout.shape.size(); ++d) {
    if (is_one(layout.shape[d]) || layout.strides[d] == Term(0)) continue;
    const Size stride = size_of(layout.strides[d]);
    auto place = order.begin();
    for (const std::size_t other : order) {
      const Size other_stride = size_of(layout.strides[other]);
      const bool outside = at_least(other_stride, stride);
      if (outside == at_least(stride, other_stride)) return std::nullopt;
      if (outside) ++place;
    }
    order.insert(place, d);
  }
  return order;
}

}  // namespace

Size element_count(const List& shape) {
  Size count(1);
  for (const Term& size : shape) count = count * size_of(size);
  return count;
}

List contiguous_strides(const List& shape) {
  List strides(shape.size());
  Size step(1);
  for (std::size_t d = shape.size(); d-- > 0;) {
    strides[d] = step;
    if (shape[d] != Term(0)) step = step * size_of(shape[d]);
  }
  return strides;
}

bool same_strides(const List& shape, const List& a, const List& b) {
  if (std::ranges::find(shape, Term(0)) != shape.end()) return true;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (!is_one(shape[d]) && a[d] != b[d]) return false;
  }
  return true;
}

bool overlap_free(const Strided& layout) {
  const auto order = dimension_order(layout);
  if (!order || std::ssize(*order) != std::ranges::count_if(layout.shape, std::not_fn(is_one)))
    return false;
  return std::ranges::adjacent_find(*order, [&layout](std::size_t outer, std::size_t inner) {
           return !at_least(size_of(layout.strides[outer]),
                            size_of(layout.strides[inner]) * size_of(layout.shape[inner]));
         }) == order->end();
}

std::optional<List> broadcast(const List& a, const List& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  List shape = a;
  for (std::size_t d = 0; d < b.size(); ++d) {
    Term& size = shape[a.size() - b.size() + d];
    if (is_one(size)) size = b[d];
    if (size != b[d] && !is_one(b[d])) return std::nullopt;
  }
  return shape;
}

// The old dimensions form runs that are contiguous within themselves. A view exists if the new
// sizes, taken from the innermost, multiply up to exactly the length of each run in turn.
std::optional<List> reshaped_strides(const Strided& layout, const List& shape) {
  if (element_count(layout.shape) != element_count(shape)) return std::nullopt;
  if (same_strides(layout.shape, layout.strides, contiguous_strides(layout.shape))) {
    return contiguous_strides(shape);
  }
  List strides(shape.size(), Term(1));
  std::size_t next = shape.size();
  for (std::size_t d = layout.shape.size(); d > 0;) {
    if (is_one(layout.shape[--d])) continue;
    const Size step = size_of(layout.strides[d]);
    Size length = size_of(layout.shape[d]);
    while (d > 0 &&
           (is_one(layout.shape[d - 1]) || size_of(layout.strides[d - 1]) == step * length)) {
      length = length * size_of(layout.shape[--d]);
    }
    for (Size covered(1); covered != length; covered = covered * size_of(shape[next])) {
      if (next == 0) return std::nullopt;
      strides[--next] = step * covered;
    }
  }
  return strides;
}

std::optional<List> elementwise_strides(std::span<const Strided> operands, const List& shape) {
  const auto spanned = static_cast<std::size_t>(std::ranges::count_if(shape, std::not_fn(is_one)));
  for (const Strided& operand : operands) {
    const auto order = dimension_order(operand);
    if (!order) return std::nullopt;
    if (std::ranges::is_sorted(*order)) {
      if (order->size() == spanned) break;
      continue;  // it agrees with the usual order, but leaves part of it to later operands
    }
    if (&operand != operands.data() || order->size() != spanned) return std::nullopt;
    List strides(shape.size(), Term(1));
    Size step(1);
    for (const std::size_t d : *order | std::views::reverse) {
      const std::size_t dimension = d + shape.size() - operand.shape.size();
      strides[dimension] = step;
      step = step * size_of(shape[dimension]);
    }
    return strides;
  }
  return contiguous_strides(shape);
}

}  // namespace regraft::impl
