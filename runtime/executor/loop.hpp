// Runs a nested graph once for each part of an axis.
#pragma once

#include <memory>

#include "executor/routine.hpp"
#include "ir/graph.hpp"

namespace regraft::impl::runtime {

/// The kernel of that `control.loop`, from its body and the routine for that. Throws an `Error` if
/// the two do not fit each other.
Kernel loop_kernel(const Graph& graph, NodeId loop, const Graph& body, Routine routine);

}  // namespace regraft::impl::runtime
