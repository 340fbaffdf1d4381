#include "analysis/order.hpp"

#include <algorithm>
#include <boost/graph/reverse_graph.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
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

/// A search along the uses, or against them, that stays between its two ends.
template <class Direction>
class Search {
 public:
  Search(const Direction& graph, NodeId from) : graph_(graph), reached_{from}, pending_{from} {}

  bool done() const { return pending_.empty(); }
  bool has_reached(NodeId node) const { return reached_.contains(node); }

  /// Gives the number of edges that it has looked at.
  std::size_t advance(const auto& within) {
    const NodeId node = pending_.back();
    pending_.pop_back();
    std::size_t edges = 0;
    for (auto [edge, end] = out_edges(node, graph_); edge != end; ++edge, ++edges) {
      const NodeId next = target(*edge, graph_);
      if (within(next) && reached_.insert(next).second) pending_.push_back(next);
    }
    return edges;
  }

 private:
  const Direction& graph_;
  boost::unordered_flat_set<NodeId> reached_;
  std::vector<NodeId> pending_;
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

// Either end may lead to most of the graph, so both search in turns until one has the answer.
Dependence dependence(const Graph& graph, NodeId node, NodeId source) {
  if (!graph.precedes(source, node)) return {false, 1};
  const boost::reverse_graph<Graph> reversed(graph);
  Search down(graph, source);
  Search up(reversed, node);
  const auto within = [&](NodeId n) {
    return !graph.precedes(n, source) && !graph.precedes(node, n);
  };
  std::size_t steps = 0;
  while (!down.done() && !up.done()) {
    steps += 2 + up.advance(within);
    if (up.has_reached(source)) return {true, steps};
    steps += 2 + down.advance(within);
    if (down.has_reached(node)) return {true, steps};
  }
  return {false, steps};
}

}  // namespace regraft::impl
