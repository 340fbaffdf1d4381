#include "executor/precomputation.hpp"

#include <algorithm>
#include <boost/pending/disjoint_sets.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <ranges>
#include <utility>

#include "analysis/alias_analysis.hpp"
#include "ir/text.hpp"

namespace regraft::impl::runtime {
namespace {

bool has_tag(const Graph& graph, NodeId node, std::string_view name) {
  return graph.tags(node).get(name) == Term(true);
}

bool is_input(const Operator& op) { return op.role == Role::param || op.role == Role::input; }

/// Builds a recipe. Its text has no name or tag of the graph's, so that other graphs find it.
class RecipeWriter {
 public:
  RecipeWriter(const Module& module, const Graph& graph) : graph_(graph), module_{module.dialects} {
    module_.graphs.emplace_back(Graph::Header{"recipe", {}, graph.header().exact_strides});
  }

  void copy(NodeId node) {
    const bool is_weight = is_input(graph_.op(node));
    if (is_weight) weights_.push_back(node);
    std::vector<Term> types;
    for (const ValueId result : graph_.results(node)) types.push_back(graph_.type(result));
    const Term arguments = is_weight ? Term(List()) : translate(graph_.arguments(node));
    Graph& own = module_.graphs.back();
    const NodeId made =
        own.insert(is_weight ? builtin(Role::input) : graph_.op(node), arguments.as<List>(), types);
    for (std::size_t i = 0; i < types.size(); ++i) {
      own.set_name(own.result(made, i), concat("v", values_.size()));
      values_[graph_.result(node, i)] = own.result(made, i);
    }
  }

  std::shared_ptr<Recipe> finish(const List& results) {
    const Term returned = translate(results);
    module_.graphs.back().insert(builtin(Role::output), {&returned, 1}, {});
    return std::make_shared<Recipe>(module_);
  }

  const std::vector<NodeId>& weights() const { return weights_; }

 private:
  const Operator& builtin(Role role) const { return module_.dialects->structural(role); }

  /// Weights and constants come in at their first use.
  Term translate(const Term& term) {
    if (const auto* value = term.get<ValueId>()) {
      if (!values_.contains(*value)) copy(graph_.definition(*value));
      return values_.at(*value);
    }
    if (!holds_values(term)) return term;
    List items;
    for (const Term& item : term.as<List>()) items.push_back(translate(item));
    return items;
  }

  const Graph& graph_;
  Module module_;
  boost::unordered_flat_map<ValueId, ValueId> values_;
  std::vector<NodeId> weights_;
};

class Extractor {
 public:
  Extractor(const Module& module, Graph& graph)
      : module_(module), graph_(graph), aliasing_(graph), fixed_(graph.node_capacity()) {}

  std::vector<PrecomputedPart> extract() {
    std::vector<NodeId> calls;
    for (const NodeId node : graph_.nodes()) {
      if (node == graph_.boundary()) break;
      fixed_[node.index] = is_fixed(node);
      if (is_input(graph_.op(node))) {
        positions_.try_emplace(node, inputs_.size());
        inputs_.push_back(node);
      } else if (fixed_[node.index]) {
        calls.push_back(node);
      }
    }
    std::vector<PrecomputedPart> parts;
    for (const std::vector<NodeId>& group : connected(calls)) {
      if (PrecomputedPart part = describe(group); part.recipe) parts.push_back(std::move(part));
    }
    take_held_as_inputs();
    for (const NodeId node : calls | std::views::reverse) {
      const auto is_unused = [this](ValueId value) { return graph_.unused(value); };
      if (std::ranges::all_of(graph_.results(node), is_unused)) graph_.erase(node);
    }
    return parts;
  }

 private:
  bool is_fixed(NodeId node) {
    const Operator& op = graph_.op(node);
    const auto stays = [&](ValueId value) {
      return has_fixed_shape(graph_.type(value)) && aliasing_.writes(value).empty() &&
             aliasing_.releases(value).empty() &&
             (aliasing_.external(value) || aliasing_.escapes(value).empty());
    };
    if (!std::ranges::all_of(graph_.results(node), stays)) return false;
    if (is_input(op)) return op.role == Role::param || has_tag(graph_, node, "frozen");
    if (op.role != Role::call) return op.role == Role::constant;
    const Traits& traits = op.traits;
    return has_tag(graph_, node, "precomputed") && op.removable() && traits.reads.empty() &&
           !traits.async && !traits.waits && !traits.collective &&
           std::ranges::none_of(graph_.arguments(node), &Term::is<GraphName>) &&
           std::ranges::all_of(graph_.operands(node),
                               [this](UseId use) { return fixed_[source(use).index]; });
  }

  NodeId source(UseId use) const { return graph_.definition(graph_.value(use)); }
  bool is_call(NodeId node) const { return graph_.op(node).role == Role::call; }

  /// The calls that pass values to each other, in groups. All are in the graph's order.
  std::vector<std::vector<NodeId>> connected(const std::vector<NodeId>& nodes) const {
    boost::disjoint_sets_with_storage<> sets(graph_.node_capacity());
    for (const NodeId node : nodes) {
      for (const UseId use : graph_.operands(node)) {
        if (is_call(source(use))) sets.union_set<std::size_t>(node.index, source(use).index);
      }
    }
    boost::unordered_flat_map<std::size_t, std::size_t> numbers;
    std::vector<std::vector<NodeId>> groups;
    for (const NodeId node : nodes) {
      if (!is_call(node)) continue;
      const auto [number, is_new] =
          numbers.try_emplace(sets.find_set<std::size_t>(node.index), groups.size());
      if (is_new) groups.emplace_back();
      groups[number->second].push_back(node);
    }
    return groups;
  }

  /// A view of a weight is not held, or the weight could never be freed. It stays in the graph.
  bool is_held(ValueId value) {
    return !aliasing_.external(value) && std::ranges::any_of(graph_.uses(value), [this](UseId use) {
      return !fixed_[graph_.user(use).index];
    });
  }

  /// It has no recipe if nothing of the group is held.
  PrecomputedPart describe(const std::vector<NodeId>& group) {
    PrecomputedPart part;
    RecipeWriter writer(module_, graph_);
    List results;
    for (const NodeId node : group) {
      writer.copy(node);
      for (const ValueId value : graph_.results(node)) {
        if (!is_held(value)) continue;
        held_.push_back(value);
        results.emplace_back(value);
        part.results.emplace_back(graph_.name(value));
      }
    }
    if (!results.empty()) part.recipe = writer.finish(results);
    for (const NodeId weight : writer.weights()) part.weights.push_back(positions_.at(weight));
    return part;
  }

  void take_held_as_inputs() {
    const auto is_other = [this](NodeId node) { return !is_input(graph_.op(node)); };
    const auto nodes = graph_.nodes();
    const NodeId first_other = *std::ranges::find_if(nodes, is_other);
    for (const NodeId input : inputs_) {
      if (graph_.precedes(first_other, input)) graph_.move(input, first_other);
    }
    for (const ValueId value : held_) {
      const Term type = graph_.type(value);
      const NodeId input =
          graph_.insert(module_.dialects->structural(Role::input), {}, {&type, 1}, first_other);
      graph_.set_tags(input, graph_.tags(graph_.definition(value)));
      graph_.transfer_name(value, graph_.result(input));
      while (const UseId use = graph_.first_use(value))
        graph_.set_operand(use, graph_.result(input));
    }
  }

  const Module& module_;
  Graph& graph_;
  AliasAnalysis aliasing_;
  /// By node, whether its results are the same in every run.
  std::vector<bool> fixed_;
  std::vector<NodeId> inputs_;
  boost::unordered_flat_map<NodeId, std::size_t> positions_;
  std::vector<ValueId> held_;
};

}  // namespace

bool has_precomputed(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(),
                             [&graph](NodeId node) { return has_tag(graph, node, "precomputed"); });
}

std::vector<PrecomputedPart> extract_precomputed(const Module& module, Graph& graph) {
  return Extractor(module, graph).extract();
}

}  // namespace regraft::impl::runtime
