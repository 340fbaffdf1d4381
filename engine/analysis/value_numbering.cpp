#include "analysis/value_numbering.hpp"

#include <boost/container_hash/hash.hpp>

#include "ir/kinds.hpp"

namespace regraft::impl {
namespace {

/// All that tells two nodes of one operator apart.
List content(const Graph& graph, NodeId node) {
  List all = graph.arguments(node);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = canonical_argument(graph, node, i, all[i]);
  if (graph.op(node).role == Role::constant) all.push_back(graph.type(graph.result(node)));
  // A host may ask for more of the optional results in one call than in another.
  for (const ValueId result : graph.results(node)) all.emplace_back(graph.type(result).is<None>());
  return all;
}

}  // namespace

NodeId ValueNumbering::find(NodeId node) {
  const Operator& op = graph_.op(node);
  if (!op.removable() || !op.traits.reads.empty()) return {};
  const List own = content(graph_, node);
  std::size_t hash = boost::hash_value(own);
  boost::hash_combine(hash, op.id);
  boost::hash_combine(hash, graph_.in_backward(node));

  NodeId& earlier = seen_[hash];
  if (is_available(earlier, node) && &graph_.op(earlier) == &op && content(graph_, earlier) == own)
    return earlier;
  earlier = node;
  return {};
}

NodeId ValueNumbering::find(NodeId node, const Term& key) {
  NodeId& earlier = keyed_[key];
  if (is_available(earlier, node)) return earlier;
  earlier = node;
  return {};
}

bool ValueNumbering::is_available(NodeId earlier, NodeId node) const {
  return earlier && !graph_.erased(earlier) && graph_.precedes(earlier, node) &&
         graph_.in_backward(earlier) == graph_.in_backward(node);
}

}  // namespace regraft::impl
