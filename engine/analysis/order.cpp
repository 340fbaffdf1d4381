#include "analysis/order.hpp"

#include <algorithm>
#include <boost/graph/breadth_first_search.hpp>
#include <boost/graph/filtered_graph.hpp>
#include <boost/unordered/unordered_flat_map.hpp>

#include "analysis/storage.hpp"
#include "ir/boost_graph.hpp"

namespace regraft {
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
bool touches(const Graph& graph, NodeId node, ValueId storage) {
  return std::ranges::any_of(graph.operands(node), [&](UseId use) {
    const ValueId operand = graph.value(use);
    return base(graph, operand) == storage ||
           (graph.op(node).traits.waits && touches(graph, graph.definition(operand), storage));
  });
}

bool overwrites(const Graph& graph, NodeId writer, NodeId other) {
  return std::ranges::any_of(graph.operands(writer), [&](UseId use) {
    return (graph.parameter(use).kind.written || graph.op(writer).traits.releases) &&
           touches(graph, other, base(graph, graph.value(use)));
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

bool storage_conflicts(const Graph& graph, NodeId a, NodeId b) {
  return overwrites(graph, a, b) || overwrites(graph, b, a);
}

bool depends_on(const Graph& graph, NodeId node, NodeId source) {
  // A hashed colour map keeps the cost proportional to the part of the graph that is reached.
  boost::unordered_flat_map<NodeId, boost::default_color_type> colours;
  boost::queue<NodeId> queue;
  boost::breadth_first_visit(boost::filtered_graph<Graph, UpTo>(graph, {&graph, node}), source,
                             queue, boost::default_bfs_visitor(),
                             boost::make_assoc_property_map(colours));
  return node != source && colours.contains(node);
}

}  // namespace regraft
