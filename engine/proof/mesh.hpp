// The axes along which work is divided: those of the mesh, and those of time.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "ir/text.hpp"

namespace regraft::impl::proof {

using Axis = std::uint8_t;
/// One bit for each axis. An axis of size 1 divides nothing, and is in no set.
using AxisSet = std::uint64_t;

/// Micro-batches follow the mesh's axes, and then comes one axis for each depth of loops.
inline constexpr Axis kMicroBatches = 16;
inline constexpr Axis kOutermostLoop = 17;
inline constexpr Axis kAxisLimit = 64;

constexpr AxisSet only(Axis axis) { return AxisSet{1} << axis; }
inline constexpr AxisSet kMeshAxes = only(kMicroBatches) - 1;

/// In the order in which they number a group's ranks, the slowest first.
inline std::vector<Axis> members(AxisSet axes) {
  std::vector<Axis> all;
  for (; axes != 0; axes &= axes - 1) all.push_back(static_cast<Axis>(std::countr_zero(axes)));
  return all;
}

struct Mesh {
  std::vector<std::string> names;
  std::vector<std::int64_t> sizes;
  /// The axes whose ranks have different batches.
  AxisSet batches = 0;
  /// The axis, if any, whose ranks each run a program of their own.
  AxisSet stages = 0;
  /// 0 until a program has taken one.
  std::int64_t micro_batches = 0;

  /// Loops have none.
  std::int64_t size(AxisSet axes) const {
    std::int64_t count = 1;
    for (const Axis axis : members(axes))
      count *= axis == kMicroBatches ? micro_batches : sizes[axis];
    return count;
  }

  std::string text(AxisSet axes) const {
    return join(members(axes), " and ", [this](Axis axis) {
      return axis < kMicroBatches    ? names[axis]
             : axis == kMicroBatches ? "the micro-batches"
                                     : "a loop";
    });
  }
};

}  // namespace regraft::impl::proof
