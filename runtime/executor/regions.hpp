// The runs of compute in a stream program, which another compiler's code may stand for.
#pragma once

#include <vector>

#include "ir/graph.hpp"
#include "streams/stream_program.hpp"

namespace regraft::impl::runtime {

/// Only frees lie between its nodes, so all of it can run where the first one does.
struct Region {
  std::vector<NodeId> nodes;
  /// What it reads from outside, and what is read outside, in the graph's order.
  std::vector<ValueId> inputs = {}, outputs = {};
};

/// The longest ones, of the nodes that `compilable` marks by their place in the graph's order.
std::vector<Region> find_regions(const Graph& graph, const StreamProgram& program,
                                 const std::vector<bool>& compilable);

}  // namespace regraft::impl::runtime
