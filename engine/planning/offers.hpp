// Puts the offers of all rules on one scale of effort, the cheapest first.
//
// The scale follows from prices alone. So one effort takes the same offers on every rank, although
// each has other activations to offer.
#pragma once

#include <cstddef>

#include "eval/builtins.hpp"

namespace regraft::impl {

/// Takes bytes saved and seconds lost. Gives the class of their price: one of four for each
/// doubling of the seconds for a byte, and the lowest if either is unknown.
const Builtin& price_builtin();

/// The least effort that takes number `index` of a rule's `count` offers in a class.
double threshold(double price_class, std::size_t index, std::size_t count);

/// Above no effort at all, and below every threshold.
inline constexpr double kLeastEffort = 1e-12;

}  // namespace regraft::impl
