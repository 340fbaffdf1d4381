// What must move up so that a node can read a value that is computed after it.
#pragma once

#include <vector>

#include "eval/work_limit.hpp"
#include "ir/graph.hpp"

namespace regraft::impl {

/// `source` and all that it is computed from after `reader`, in their order. It is empty if one of
/// them does more than compute, or depends on `reader`.
std::vector<NodeId> nodes_to_hoist(const Graph& graph, NodeId source, NodeId reader,
                                   WorkLimit& work_limit);

}  // namespace regraft::impl
