// What the dialects say about one module: the meanings of its calls, and its mesh.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "edit/typed_calls.hpp"
#include "edit/workspace.hpp"
#include "proof/mesh.hpp"
#include "rewrite/rule_set.hpp"

namespace regraft::impl::proof {

class Facts {
 public:
  /// The module gains the calls in which meanings are spelt.
  Facts(Module& module, const RuleSet& rules)
      : module_(module), rules_(rules), workspaces_(module, rules.formulas, oracle_, conditions_) {}
  Facts(const Facts&) = delete;
  Facts& operator=(const Facts&) = delete;

  const Module& module() const { return module_; }
  const RuleSet& rules() const { return rules_; }

  /// What the operator's `means` gives, or unknown. The calls in it are inserted before the node,
  /// and appended to `made`.
  Term meaning(const Graph& graph, NodeId node, std::vector<NodeId>& made);
  /// The text of that clause.
  Where meaning_text(const Operator& op) const;
  /// The result types that the operator's `gives` finds for a node, if it finds any. Nothing also
  /// for a call like one that was asked about before, with the same types.
  std::optional<List> inferred_types(const Graph& graph, NodeId node);
  Term axes(const Graph& graph, NodeId node) { return workspaces_.of(graph).typing.axes(node); }
  Term strides(const Graph& graph, ValueId value) {
    return workspaces_.of(graph).typing.strides(value);
  }

  /// Calls a function of the standard dialects.
  Term ask(const Graph& graph, std::string_view function, List arguments = {});
  /// Without the axes that parameters' tags speak of.
  Mesh mesh(const Graph& graph);
  /// Of a group's name, or of a list of the axes' names. Nothing if the mesh has no such group.
  std::optional<AxisSet> axes_of(const Graph& graph, const Term& group, const Mesh& mesh);
  /// Types that differ only in their precision have one kind.
  Term number_kind(const Graph& graph, const Term& type);

 private:
  const TypeRule* rule_for(const Operator& op) const;

  Module& module_;
  const RuleSet& rules_;
  Oracle oracle_;
  Conditions conditions_;
  Workspaces workspaces_;
  std::map<std::string, std::optional<AxisSet>> groups_;
  std::map<std::string, Term> kinds_;
  std::map<const Graph*, TypedCalls> typed_;
};

}  // namespace regraft::impl::proof
