// Copies a part of a graph into a graph of its own, for an operator that takes one.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/graph.hpp"

namespace regraft::impl {

struct Nested {
  Graph graph;
  /// The nodes that it repeats.
  std::vector<NodeId> originals;
  /// The other values that they read, which it takes after the given inputs.
  std::vector<ValueId> captured;
};

/// The graph that computes the outputs from the inputs. It has the nodes that lie on a way from
/// one to the other. Throws a `Refusal` unless all of those are pure.
Nested nest(const Graph& outer, std::string name, std::span<const ValueId> inputs,
            std::span<const ValueId> outputs, const Operator& input, const Operator& output);

}  // namespace regraft::impl
