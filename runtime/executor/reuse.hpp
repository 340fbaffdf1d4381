// Spares elementwise arithmetic a new tensor, where an operand is not needed afterwards.
#pragma once

#include "executor/routine.hpp"
#include "ir/graph.hpp"

namespace regraft::impl::runtime {

/// Lets such instructions write their result over that operand, if nothing else holds its memory
/// when they run. Marks the inputs that are only added, and so need no memory if they are zeros.
void reuse_operands(const Graph& graph, Routine& routine);

}  // namespace regraft::impl::runtime
