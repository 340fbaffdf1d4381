// Finds the functions that the rule language provides, by name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "eval/builtins.hpp"

namespace regraft::impl {

/// The function of that name and arity, else one of that name, else null.
const Builtin* find_builtin(std::string_view name, std::size_t arity);
std::vector<std::string> builtin_names();
/// Whether the function looks at more of the graph than its arguments' types.
bool inspects_graph(const Builtin& builtin);

}  // namespace regraft::impl
