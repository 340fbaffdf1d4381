// Which element of a term stands at each position of a tensor, on each rank.
//
// A position, counted in row-major order, is written in mixed radix, and so is the rank's place
// along each axis. Every digit has a stride, and the element is the sum of the digits times their
// strides. Reshaping thus changes nothing, transposing reorders digits, and a collective moves them
// between the tensor and an axis. Neighbours that could be one digit are, so equal layouts compare
// equal.
#pragma once

#include <boost/container/small_vector.hpp>
#include <optional>
#include <vector>

#include "proof/extent.hpp"

namespace regraft::impl::proof {

/// In the place of an axis, the position within the rank's own tensor.
inline constexpr Axis kLocal = kAxisLimit;

struct Digit {
  Extent size, stride;
  Axis axis = kLocal;

  friend bool operator==(const Digit&, const Digit&) = default;
};

class Layout {
 public:
  using Digits = boost::container::small_vector<Digit, 3>;

  static Layout dense(Extent count) { return Layout().add({count, kOne}); }
  static Layout repeated(Extent count) { return Layout().add({count, kNone}); }
  /// The digits must be in the order of their axes.
  static Layout from(const Digits& digits);

  /// By axis with the local ones last, and the slowest first. An axis whose strides would all be 0
  /// has none.
  const Digits& digits() const { return digits_; }
  /// The axes along which ranks have different elements.
  AxisSet axes() const;
  /// Whether one element stands everywhere.
  bool constant() const;

  /// The digits of one axis, as local ones.
  Layout along(Axis axis) const;
  /// The same, with the local digits of `other` as those of the axis.
  Layout with(Axis axis, const Layout& other) const;
  /// The local digits in runs of these sizes, unless a run would end at no multiple of a stride.
  std::optional<std::vector<Layout>> cut(const Shape& sizes) const;
  /// The reverse, with this layout's digits for the axes.
  Layout joined(const std::vector<Layout>& runs) const;

  friend bool operator==(const Layout&, const Layout&) = default;

 private:
  Layout& add(const Digit& digit);

  Digits digits_;
};

}  // namespace regraft::impl::proof
