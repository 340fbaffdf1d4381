// Applies a rule set to the graphs of a module.
#pragma once

#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "edit/record.hpp"
#include "ir/module.hpp"
#include "rewrite/rule_set.hpp"

namespace regraft::impl {

struct RewriteSettings {
  /// Parameters that the layout rules have already tagged. Without it, those rules run on the
  /// module's own parameters.
  const Graph* layout = nullptr;
  Oracle oracle = {};
  Conditions conditions = {};
  RuleFilter disabled = {};
  /// Rewriting stops after so many firings. The gradients may then not fit their parameters yet.
  std::size_t max_firings = std::numeric_limits<std::size_t>::max();
  /// Called after each firing, with the module as that firing left it.
  std::function<void(const Record&)> on_firing = {};
  /// Called when a pass is done with a graph. It must leave the graph as it finds it.
  std::function<void(const Pass&, Graph&)> after_pass = {};
  /// Called with each rule whose error makes rewriting start again with more effort.
  std::function<void(const Rule&)> on_retry = {};
  /// Called before the first firing.
  std::function<void(double)> on_effort = {};
  /// Called before each attempt at a match. It may throw, to cancel.
  std::function<void()> poll = {};
  /// With it, rules of the forward stage must keep the paths of gradients.
  std::optional<Differentiation> differentiation = {};
  /// Called with the least effort that takes each offer.
  std::function<void(double)> on_offer = {};
};

struct Report {
  /// How often each rule fired. Rules that never did are absent.
  std::map<std::string, std::size_t> fired;
  /// Notes on the rules of a stage that no graph is at.
  std::vector<Diagnostic> skipped;
  /// Notes on users' rules that matched but were refused every time.
  std::vector<Diagnostic> refusals;
};

/// What a rule's `error` or `ensure` ends rewriting with.
class RuleError : public Error {
 public:
  RuleError(const Rule& rule, Diagnostic diagnostic) : Error(std::move(diagnostic)), rule_(&rule) {}
  const Rule& rule() const { return *rule_; }

 private:
  const Rule* rule_;
};

/// Whether the graph is at the pass's stage, or at none.
bool applies(const Pass& pass, const Graph& graph);

/// The module must have been read with the set's dialects. Throws an `Error`, and then leaves the
/// module partly rewritten.
Report rewrite(Module& module, const RuleSet& rules, const RewriteSettings& settings = {});

}  // namespace regraft::impl
