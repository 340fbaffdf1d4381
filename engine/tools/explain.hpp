// Answers "why did this rule not fire?" and "where did this node come from?".
#pragma once

#include <string>

#include "rewrite/rewrite.hpp"

namespace regraft::impl {

struct Question {
  /// Either may be empty. The value's name has no `%`.
  std::string rule, value;
};

/// Rewrites the module and gives the answer as text. Throws an `Error`.
std::string explain(Module& module, const RuleSet& rules, const Question& question,
                    RewriteSettings settings = {});

}  // namespace regraft::impl
