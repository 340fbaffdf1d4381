// What the stages of a pipeline run.
#pragma once

#include "ir/graph.hpp"
#include "ops/kernel.hpp"

namespace regraft::impl::runtime {

/// Empty for a node of any other operator.
Kernel stage_kernel(const Graph& graph, NodeId node);

}  // namespace regraft::impl::runtime
