// What an expression can evaluate to, as far as that is known while loading.
#pragma once

#include <cstdint>
#include <string>

#include "ir/operator.hpp"

namespace regraft::impl {

/// A set of possibilities. An expression is ill typed only if it has none in common with its place.
using Sort = std::uint8_t;

namespace sort {
inline constexpr Sort kTruth = 1, kNumber = 2, kText = 4, kList = 8;
/// A value, a node or a use.
inline constexpr Sort kNode = 16;
/// A type, a declared literal or a graph's name.
inline constexpr Sort kWord = 32;
inline constexpr Sort kNone = 64, kAny = 127;
/// A value can hold a number.
inline constexpr Sort kNumeric = kNumber | kNode;
/// What has a type, or is one.
inline constexpr Sort kTyped = kNumeric | kWord | kTruth;
}  // namespace sort

Sort sort_of(const Term& constant);
Sort sort_of(const Kind& kind);
/// As in "a number or a list".
std::string describe(Sort possibilities);

}  // namespace regraft::impl
