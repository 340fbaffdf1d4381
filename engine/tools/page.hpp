// One self-contained HTML page that shows a module before and after rewriting.
#pragma once

#include <string>
#include <string_view>

#include "rewrite/rewrite.hpp"

namespace regraft::impl {

/// Rewrites the module, and gives the page. Throws an `Error`.
std::string rewrite_to_page(Module& module, const RuleSet& rules, std::string_view title,
                            RewriteSettings settings = {});

}  // namespace regraft::impl
