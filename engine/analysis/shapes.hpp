// The algebra of shapes and strides. A function gives nothing where its answer is not provable.
#pragma once

#include <optional>
#include <span>

#include "ir/term.hpp"

namespace regraft::impl {

/// A tensor's sizes and strides, each an integer or a symbolic size.
struct Strided {
  List shape;
  List strides;
};

Size element_count(const List& shape);

List contiguous_strides(const List& shape);

/// Whether both put every element at the same offset. The stride of a size of 1 is irrelevant.
bool same_strides(const List& shape, const List& a, const List& b);

/// Whether no two indices lead to one element, as they do in an expanded tensor.
bool overlap_free(const Strided& layout);

std::optional<List> broadcast(const List& a, const List& b);

/// The strides of a view with another shape, if one exists.
std::optional<List> reshaped_strides(const Strided& layout, const List& shape);

/// The strides of a new tensor that is laid out in the dimension order of its operands.
std::optional<List> elementwise_strides(std::span<const Strided> operands, const List& shape);

}  // namespace regraft::impl
