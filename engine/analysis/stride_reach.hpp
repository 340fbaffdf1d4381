// Whether the strides of a value can matter: whether its uses lead to an operator that is
// `strided`, or that gives a view or a copy depending on them.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <span>

#include "ir/graph.hpp"

namespace regraft::impl {

bool may_copy(const Operator& op);

/// Remembers what each search found, so that all searches together take about linear time. A
/// remembered consumer may have lost its connection since, which errs on the safe side.
class StrideReach {
 public:
  explicit StrideReach(const Graph& graph) : graph_(graph) {}

  /// A node that depends on strides and that the uses lead to, if there is one.
  NodeId consumer(std::span<const UseId> uses);

  /// After a way from `value` to such a node may have opened.
  void connected(ValueId value);

 private:
  const Graph& graph_;
  /// An absent consumer means that the node leads to none.
  boost::unordered_flat_map<NodeId, NodeId> consumers_;
};

}  // namespace regraft::impl
