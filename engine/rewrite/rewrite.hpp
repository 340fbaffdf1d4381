// Applies a rule set to the graphs of a module.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/module.hpp"
#include "rewrite/rule_set.hpp"

namespace regraft {

struct RewriteSettings {
  /// Parameters that the layout rules have already tagged. Without it, those rules run on the
  /// module's own parameters.
  const Graph* layout = nullptr;
  TypeOracle oracle = {};
};

struct Report {
  /// How often each rule fired. Rules that never did are absent.
  std::map<std::string, std::size_t> fired;
  /// Notes on the rules of a stage that no graph is at.
  std::vector<Diagnostic> skipped;
  /// Notes on users' rules that matched but were refused every time.
  std::vector<Diagnostic> refusals;
};

/// The module must have been read with the set's dialects. Throws an `Error`, and then leaves the
/// module partly rewritten.
Report rewrite(Module& module, const RuleSet& rules, const RewriteSettings& settings = {});

}  // namespace regraft
