// The literals and types of graph files, as LibTorch's values.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <string>

#include "ir/term.hpp"

namespace regraft::impl::runtime {

/// Throws an `Error` for a literal that means nothing to LibTorch.
c10::IValue to_ivalue(const Term& literal);

/// The value of a `constant` node.
c10::IValue make_constant(const Term& elements, const Term& type);

/// Throws unless it is the type of a tensor whose sizes are all known.
at::Tensor make_zeros(const Term& type);

/// A copy in a new buffer. Along a stride of 0, it repeats the first element.
at::Tensor copy_with_strides(const at::Tensor& tensor, at::IntArrayRef strides);

/// What the value is, if it is not of the type. Symbolic sizes match any size.
std::optional<std::string> mismatch(const c10::IValue& value, const Term& type);

/// The dimensions of the type, from that with the longest stride down.
std::vector<std::int64_t> memory_order(const Term& type);

}  // namespace regraft::impl::runtime
