// A group of rules that run together, and the loop that runs them on a graph.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "edit/firing.hpp"
#include "rewrite/rule_index.hpp"

namespace regraft::impl {

using RuleFilter = std::function<bool(const Rule&)>;

/// Either one rule that visits each node once, or several rules that run to a fixpoint.
class Pass {
 public:
  Pass(std::string set, Stage stage, std::vector<const Rule*> rules);

  const std::string& set() const { return set_; }
  Stage stage() const { return stage_; }
  const std::vector<const Rule*>& rules() const { return rules_; }
  bool once() const { return rules_.front()->once; }

  /// Told of each firing and its root. Gives false to stop the pass there.
  using Listener = std::function<bool(const Rule&, NodeId)>;

  /// Told of each offer's threshold. Gives whether it is taken.
  using Planner = std::function<bool(double)>;

  /// Skips the rules that are `disabled`, which may be empty. Throws a `Fault` if rewriting does
  /// not end.
  void run(const Graph& graph, Firing& firing, const RuleFilter& disabled, const Planner& accepts,
           const Listener& fired) const;

 private:
  void run_in_order(const Graph& graph, Firing& firing, const Planner& accepts,
                    const Listener& fired) const;

  std::string set_;
  Stage stage_;
  std::vector<const Rule*> rules_;
  RuleIndex index_;
  bool local_;
};

}  // namespace regraft::impl
