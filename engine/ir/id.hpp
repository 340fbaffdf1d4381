// Indices into a graph's arenas. Each kind has a type of its own, so they cannot be mixed up.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace regraft::impl {

template <class Tag>
struct Id {
  static constexpr std::uint32_t kAbsent = std::numeric_limits<std::uint32_t>::max();
  std::uint32_t index = kAbsent;

  static Id at(std::size_t index) { return {static_cast<std::uint32_t>(index)}; }
  explicit operator bool() const { return index != kAbsent; }
  friend auto operator<=>(Id, Id) = default;
  friend std::size_t hash_value(Id id) { return id.index; }
};

using NodeId = Id<struct NodeTag>;
using ValueId = Id<struct ValueTag>;
/// One operand slot of one node.
using UseId = Id<struct UseTag>;

}  // namespace regraft::impl
