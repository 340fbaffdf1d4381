#include "edit/nesting.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <utility>

#include "edit/refusal.hpp"

namespace regraft::impl {
namespace {

using Nodes = boost::unordered_flat_set<NodeId>;

Nodes dependents(const Graph& graph, std::span<const ValueId> values) {
  Nodes found;
  std::vector<ValueId> pending(values.begin(), values.end());
  while (!pending.empty()) {
    const ValueId value = pending.back();
    pending.pop_back();
    for (const UseId use : graph.uses(value)) {
      if (found.insert(graph.user(use)).second)
        std::ranges::copy(graph.results(graph.user(use)), std::back_inserter(pending));
    }
  }
  return found;
}

/// In their order.
std::vector<NodeId> nodes_between(const Graph& graph, std::span<const ValueId> inputs,
                                  std::span<const ValueId> outputs) {
  Nodes candidates = dependents(graph, inputs);
  std::vector<NodeId> found;
  std::vector<ValueId> pending(outputs.begin(), outputs.end());
  while (!pending.empty()) {
    const ValueId value = pending.back();
    pending.pop_back();
    const NodeId node = graph.definition(value);
    if (std::ranges::count(inputs, value) > 0 || candidates.erase(node) == 0) continue;
    found.push_back(node);
    for (const UseId use : graph.operands(node)) pending.push_back(graph.value(use));
  }
  std::ranges::sort(found, [&graph](NodeId a, NodeId b) { return graph.precedes(a, b); });
  return found;
}

class Copier {
 public:
  Copier(const Graph& outer, Graph& inner) : outer_(outer), inner_(inner) {}

  bool has(ValueId value) const { return copies_.contains(value); }

  void add_input(const Operator& input, ValueId value) {
    if (has(value))
      refuse("a nested graph would take ", to_string(value, outer_.namer()), " twice");
    const NodeId made = inner_.insert(input, {}, {&outer_.type(value), 1}, first_call_);
    note(value, inner_.result(made));
  }

  void add_call(NodeId node) {
    List types;
    for (const ValueId result : outer_.results(node)) types.push_back(outer_.type(result));
    const NodeId made =
        inner_.insert(outer_.op(node), copied(outer_.arguments(node)).as<List>(), types);
    inner_.set_tags(made, outer_.tags(node));
    if (!first_call_) first_call_ = made;
    for (std::size_t i = 0; i < types.size(); ++i) {
      if (has(outer_.result(node, i))) {
        name(inner_.result(made, i), "unused");
      } else {
        note(outer_.result(node, i), inner_.result(made, i));
      }
    }
  }

  Term copied(const Term& term) const {
    return with_values_replaced(term, [this](ValueId value) { return copies_.at(value); });
  }

 private:
  void note(ValueId original, ValueId copy) {
    copies_.emplace(original, copy);
    name(copy, outer_.name(original).empty() ? "value" : outer_.name(original));
  }

  void name(ValueId value, std::string_view stem) {
    std::string text(stem);
    for (std::size_t i = value.index; inner_.find_value(text); ++i) text = concat(stem, "_", i);
    inner_.set_name(value, text);
  }

  const Graph& outer_;
  Graph& inner_;
  NodeId first_call_;
  boost::unordered_flat_map<ValueId, ValueId> copies_;
};

}  // namespace

Nested nest(const Graph& outer, std::string name, std::span<const ValueId> inputs,
            std::span<const ValueId> outputs, const Operator& input, const Operator& output) {
  Nested made{Graph({std::move(name), outer.header().stage, outer.header().exact_strides}),
              nodes_between(outer, inputs, outputs),
              {}};
  Copier copier(outer, made.graph);
  const auto capture = [&](ValueId value) {
    if (copier.has(value)) return;
    made.captured.push_back(value);
    copier.add_input(input, value);
  };
  for (const ValueId value : inputs) copier.add_input(input, value);
  for (const NodeId node : made.originals) {
    const Operator& op = outer.op(node);
    if (!op.removable() || op.traits.async || op.traits.waits || !op.traits.reads.empty())
      refuse(describe(outer, node), " cannot be nested, as it does more than compute");
    for (const UseId use : outer.operands(node)) capture(outer.value(use));
    copier.add_call(node);
  }
  std::ranges::for_each(outputs, capture);
  const Term returned = copier.copied(List(outputs.begin(), outputs.end()));
  made.graph.insert(output, {&returned, 1}, {});
  return made;
}

}  // namespace regraft::impl
