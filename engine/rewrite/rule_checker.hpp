// Checks rule files again and again, as an editor has them. Most of a load goes into the standard
// dialects, so these are loaded once.
#pragma once

#include <functional>
#include <vector>

#include "rewrite/rule_set.hpp"

namespace regraft::impl {

/// Gives the errors and the warnings that `load_rules` would.
using RuleChecker = std::function<std::vector<Diagnostic>(const LoadRequest&)>;

/// For requests that have the same standard dialects and options as this one.
RuleChecker make_checker(const LoadRequest& request);

}  // namespace regraft::impl
