// Draws graphs in Graphviz's language.
#pragma once

#include <string>

#include "ir/module.hpp"
#include "tools/history.hpp"

namespace regraft::impl {

/// One digraph for each graph, with a box for each module and a colour for each rule.
std::string to_dot(const Module& module, const History& history);

}  // namespace regraft::impl
