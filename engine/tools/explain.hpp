// Answers "why did this rule not fire?" and "where did this node come from?".
#pragma once

#include <span>
#include <string>
#include <vector>

#include "rewrite/rewrite.hpp"

namespace regraft::impl {

struct Question {
  /// Either may be empty. The value's name has no `%`.
  std::string rule, value;
};

/// Rewrites the module and gives the answer as text. Throws an `Error`.
std::string explain(Module& module, const RuleSet& rules, const Question& question,
                    RewriteSettings settings = {});

/// What became of one rule.
struct Explanation {
  /// Whether it had its turn.
  bool ran = false;
  std::size_t firings = 0;
  /// If it never fired, why not, in one line.
  std::string reason = {};
  /// What `explain` says of it.
  std::string text = {};
};

/// Rewrites the module once, and explains each of the asked rules. Throws an `Error`.
std::vector<Explanation> survey(Module& module, const RuleSet& rules,
                                std::span<const Rule* const> asked, RewriteSettings settings = {});

}  // namespace regraft::impl
