// Rule files, loaded and checked. A rule set never changes, so threads can share one.
#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ir/dialects.hpp"
#include "rewrite/pass.hpp"
#include "rewrite/program.hpp"
#include "syntax/source.hpp"

namespace regraft {

struct LoadRequest {
  /// Holds the standard sets, and under dialects/ the dialects that are always loaded.
  std::filesystem::path standard_folder;
  /// Names of standard sets, or paths.
  std::vector<std::string> sets = {};
  std::map<std::string, std::string> options = {};
  /// Asked about an operator that a rule names and no file declares. Gives the text of its
  /// declaration, or nothing.
  std::function<std::string(std::string_view)> declare_operator = {};
};

struct RuleSet {
  Sources sources;
  std::shared_ptr<Dialects> dialects = std::make_shared<Dialects>();
  std::deque<Function> functions;
  std::deque<Rule> rules;
  /// Indexed by operator id.
  std::vector<TypeRule> type_rules;
  /// In the order in which they run.
  std::vector<Pass> passes;
  std::map<std::string, Term> options;
  /// What is probably a mistake, but does not stop the rules from running.
  std::vector<Diagnostic> warnings;
};

/// Throws an `Error` with all the mistakes that it finds.
std::shared_ptr<const RuleSet> load_rules(const LoadRequest& request);

}  // namespace regraft
