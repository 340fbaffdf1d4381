#include "analysis/order.hpp"

#include <algorithm>
#include <boost/graph/breadth_first_search.hpp>
#include <boost/graph/filtered_graph.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <vector>

#include "ir/boost_graph.hpp"

namespace regraft::impl {
namespace {

bool listed(std::span<const std::string> classes, std::string_view name) {
  return std::ranges::find(classes, name) != classes.end();
}

bool disturbs(const Operator& actor, const Operator& other, std::span<const std::string> ignored) {
  if (actor.opaque()) {
    return !listed(ignored, kOpaqueEffect) &&
           (has_effects(other, ignored) || !other.traits.reads.empty());
  }
  return std::ranges::any_of(actor.traits.effects, [&](const std::string& effect) {
    return !listed(ignored, effect) && other.reads(effect);
  });
}

/// An unfinished operation goes on reading its operands until its wait.
bool touches(const Graph& graph, AliasAnalysis& aliasing, NodeId node, ValueId owner) {
  return std::ranges::any_of(graph.operands(node), [&](UseId use) {
    const ValueId operand = graph.value(use);
    return aliasing.base(operand) == owner ||
           (graph.op(node).traits.waits &&
            touches(graph, aliasing, graph.definition(operand), owner));
  });
}

bool overwrites(const Graph& graph, AliasAnalysis& aliasing, NodeId writer, NodeId other) {
  return std::ranges::any_of(graph.operands(writer), [&](UseId use) {
    return (graph.parameter(use).kind.written || graph.op(writer).traits.releases) &&
           touches(graph, aliasing, other, aliasing.base(graph.value(use)));
  });
}

/// Keeps the edges that end at or before `limit`. No others can lie on a path to it.
struct UpTo {
  const Graph* graph = nullptr;
  NodeId limit;
  bool operator()(UseId use) const { return !graph->precedes(limit, graph->user(use)); }
};

}  // namespace

bool has_effects(const Operator& op, std::span<const std::string> ignored) {
  if (op.opaque()) return !listed(ignored, kOpaqueEffect);
  return std::ranges::any_of(op.traits.effects,
                             [ignored](const std::string& name) { return !listed(ignored, name); });
}

bool effects_conflict(const Operator& a, const Operator& b, std::span<const std::string> ignored) {
  return disturbs(a, b, ignored) || disturbs(b, a, ignored);
}

bool storage_conflicts(const Graph& graph, AliasAnalysis& aliasing, NodeId a, NodeId b) {
  return overwrites(graph, aliasing, a, b) || overwrites(graph, aliasing, b, a);
}

bool sized_alike_on_all_ranks(const Graph& graph, ValueId value) {
  constexpr int kMostLookedAt = 64;
  const auto pins_size = [&graph](UseId use) {
    const Operator& op = graph.op(graph.user(use));
    return op.role == Role::grad
               ? graph.op(graph.definition(graph.argument(graph.user(use), 0).as<ValueId>()))
                         .role == Role::param
               : op.traits.collective;
  };
  std::vector<ValueId> pending{value};
  for (int looked_at = 0; !pending.empty() && looked_at < kMostLookedAt; ++looked_at) {
    const ValueId next = pending.back();
    pending.pop_back();
    const NodeId node = graph.definition(next);
    if (graph.op(node).role == Role::param || graph.op(node).traits.collective) continue;
    if (std::ranges::any_of(graph.uses(next), pins_size)) continue;
    if (graph.operands(node).empty()) return false;
    for (const UseId use : graph.operands(node)) pending.push_back(graph.value(use));
  }
  return pending.empty();
}

Dependence dependence(const Graph& graph, NodeId node, NodeId source) {
  constexpr std::size_t kStepsPerNode = 4;
  // A hashed colour map keeps the cost proportional to the part of the graph that is reached.
  boost::unordered_flat_map<NodeId, boost::default_color_type> colours;
  boost::queue<NodeId> queue;
  boost::breadth_first_visit(boost::filtered_graph<Graph, UpTo>(graph, {&graph, node}), source,
                             queue, boost::default_bfs_visitor(),
                             boost::make_assoc_property_map(colours));
  return {node != source && colours.contains(node), kStepsPerNode * colours.size()};
}

}  // namespace regraft::impl
