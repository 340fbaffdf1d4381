// Types that are known in part: `f32[?1, 8]` has a size that is not, `f32[*]` has no known rank,
// and `?` is any type at all.
//
// An unknown size is a symbol, so `?1` provably equals `?1`. Unlike any other symbol it promises
// nothing, and so it is compatible with every size. A bare `?` stands in a shape only on its way
// into a graph, where it is given a number.
#pragma once

#include <string>
#include <string_view>

#include "ir/module.hpp"

namespace regraft::impl {

/// The tensor type with no known rank. To all that reckons with shapes, it is no tensor.
Term unranked(std::string dtype);

/// The element type of a tensor type, ranked or not, or null.
const std::string* dtype_of(const Term& type);

bool is_partial(const Term& type);

/// Whether one value could have both types, strides aside.
bool compatible(const Term& a, const Term& b);

/// What two compatible types of one value say together. Of two unknown sizes, that of `preferred`
/// stays.
Term sharpened(const Term& preferred, const Term& other);

/// The type with a bare `?` for each size that is not known.
Term anonymized(const Term& type);

/// The type with a number that the module has not used for each bare `?`.
Term numbered(const Term& type, Module& module);
/// The same for all of the module's types.
void number_unknown_sizes(Module& module);

}  // namespace regraft::impl
