// Finds nodes that repeat an earlier node.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstddef>

#include "ir/graph.hpp"

namespace regraft::impl {

/// Remembers each node that it is asked about, so asking about all nodes in order finds all
/// repeats.
class ValueNumbering {
 public:
  explicit ValueNumbering(const Graph& graph) : graph_(graph) {}

  /// An earlier call in the same phase with the same operator and arguments, if the operator's
  /// result depends on nothing else. Or an earlier constant with the same elements and type.
  NodeId find(NodeId node);
  /// An earlier node in the same phase that was asked about with an equal key.
  NodeId find(NodeId node, const Term& key);

 private:
  bool is_available(NodeId earlier, NodeId node) const;

  const Graph& graph_;
  /// By hash. An entry is checked when it is used, so edits need not be reported.
  boost::unordered_flat_map<std::size_t, NodeId> seen_;
  boost::unordered_flat_map<Term, NodeId> keyed_;
};

}  // namespace regraft::impl
