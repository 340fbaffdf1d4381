// Rule files, loaded and checked. A rule set never changes, so threads can share one.
#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "eval/program.hpp"
#include "ir/dialects.hpp"
#include "rewrite/pass.hpp"
#include "syntax/source.hpp"

namespace regraft::impl {

struct LoadRequest {
  /// Holds the standard sets, and under dialects/ the standard dialects.
  std::filesystem::path standard_folder;
  /// Names of standard sets, or paths.
  std::vector<std::string> sets = {};
  std::map<std::string, std::string> options = {};
  /// Asked about an operator that a rule names and no file declares. Gives the text of its
  /// declaration, or nothing.
  std::function<std::string(std::string_view)> declare_operator = {};
  /// Files that are not on disk, by the names that `sets` and `use` know them by.
  std::map<std::string, std::string> texts = {};
  /// Functions of the host's, which every file of the host's sees.
  std::map<std::string, Function> natives = {};
  bool standard_dialects = true;
};

/// A bare name is a standard set, and anything else a path.
inline bool is_path(std::string_view set) {
  return set.find_first_of("./") != std::string_view::npos;
}

struct RuleSet {
  Sources sources;
  std::shared_ptr<Dialects> dialects = std::make_shared<Dialects>();
  std::deque<Function> functions;
  std::deque<Rule> rules;
  Formulas formulas;
  /// The public functions of the standard dialects, by which tools ask them about the mesh.
  std::map<std::string, const Function*, std::less<>> dialect_functions;
  /// In the order in which they run.
  std::vector<Pass> passes;
  std::map<std::string, Term> options;
  /// Whether any rule calls `effort()`, and whether any has an `offer`.
  bool asks_effort = false, has_offers = false;
  /// What is probably a mistake, but does not stop the rules from running.
  std::vector<Diagnostic> warnings;

  bool heeds_effort() const { return asks_effort || has_offers; }
};

/// The rules of that name, of which each file may have one. Throws a `Fault` at `name` if there is
/// none.
std::vector<const Rule*> find_rules(const RuleSet& rules, Where name);

/// Throws an `Error` with all the mistakes that it finds.
std::shared_ptr<const RuleSet> load_rules(const LoadRequest& request);

}  // namespace regraft::impl
