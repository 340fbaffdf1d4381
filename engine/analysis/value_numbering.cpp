#include "analysis/value_numbering.hpp"

#include <boost/container_hash/hash.hpp>

#include "ir/kinds.hpp"

namespace regraft::impl {
namespace {

List canonical_arguments(const Graph& graph, NodeId node) {
  List all = graph.arguments(node);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = canonical_argument(graph, node, i, all[i]);
  return all;
}

}  // namespace

NodeId ValueNumbering::find(NodeId node) {
  const Operator& op = graph_.op(node);
  if (op.role != Role::call || !op.removable() || !op.traits.reads.empty()) return {};
  const List arguments = canonical_arguments(graph_, node);
  std::size_t hash = boost::hash_value(arguments);
  boost::hash_combine(hash, op.id);
  boost::hash_combine(hash, graph_.in_backward(node));

  NodeId& earlier = seen_[hash];
  if (earlier && !graph_.erased(earlier) && graph_.precedes(earlier, node) &&
      &graph_.op(earlier) == &op && graph_.in_backward(earlier) == graph_.in_backward(node) &&
      canonical_arguments(graph_, earlier) == arguments) {
    return earlier;
  }
  earlier = node;
  return {};
}

}  // namespace regraft::impl
