// Views that are made in the same way from the same value. Tracing leaves one for each use of a
// tensor, and patterns see through them.
#pragma once

#include <vector>

#include "analysis/alias_analysis.hpp"

namespace regraft::impl {

bool are_equal_views(const Graph& graph, AliasAnalysis& aliasing, ValueId a, ValueId b);

/// The value, and the views that equal it. `steps` grows by the work that this takes.
std::vector<ValueId> equal_views(const Graph& graph, AliasAnalysis& aliasing, ValueId value,
                                 std::size_t& steps);

}  // namespace regraft::impl
