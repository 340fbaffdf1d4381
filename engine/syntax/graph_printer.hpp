// Prints graphs canonically: equal graphs give equal text, and the text reads back to the graph.
#pragma once

#include <string>

#include "ir/module.hpp"

namespace regraft::impl {

/// The text stands alone: it declares all that it uses beyond the standard dialects.
std::string print(const Module& module);

/// The node's line, without indentation and tags.
std::string print(const Graph& graph, NodeId node);

/// The tags as they end a node's line, with the space before them.
std::string print(const Tags& tags);

}  // namespace regraft::impl
