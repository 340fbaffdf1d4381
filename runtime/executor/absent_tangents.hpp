// What follows in backward when the loss does not depend on some of a graph's outputs.
#pragma once

#include <cstddef>
#include <set>
#include <string>

#include "ir/graph.hpp"

namespace regraft::impl::runtime {

/// The values that come from the `absent` inputs of backward alone, and flow into something else.
/// They are zero, unless they are zero times infinity, which eager PyTorch would never compute.
std::set<std::string> values_to_clear(const Graph& graph, const std::set<std::size_t>& absent);

}  // namespace regraft::impl::runtime
