// A group of rules that run together, and the loop that runs them on a graph.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "rewrite/firing.hpp"
#include "rewrite/rule_index.hpp"

namespace regraft {

/// Either one rule that visits each node once, or several rules that run to a fixpoint.
class Pass {
 public:
  Pass(std::string set, Stage stage, std::vector<const Rule*> rules);

  const std::string& set() const { return set_; }
  Stage stage() const { return stage_; }
  const std::vector<const Rule*>& rules() const { return rules_; }
  bool once() const { return rules_.front()->once; }

  /// Calls `fired` after each firing. Throws a `Fault` if rewriting does not end.
  void run(const Graph& graph, Firing& firing, const std::function<void(const Rule&)>& fired) const;

 private:
  std::string set_;
  Stage stage_;
  std::vector<const Rule*> rules_;
  RuleIndex index_;
  bool local_;
};

}  // namespace regraft
