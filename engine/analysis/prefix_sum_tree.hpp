// Amounts booked on the nodes of a graph, with their totals and peaks over any range of it.
//
// It is a treap in execution order whose branches remember their sums, so a change and a question
// each take logarithmic time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ir/graph.hpp"

namespace regraft::impl {

/// How a level changes over a range, and the most that it rises above its start there.
struct Level {
  std::int64_t change = 0, peak = 0;

  friend Level operator+(const Level& first, const Level& then) {
    return {first.change + then.change, std::max(first.peak, first.change + then.peak)};
  }
};

struct Entry {
  /// Bytes: all of them, those of communication buffers, and the others.
  Level all, buffers, rest;
  double seconds = 0;
  /// The bytes of the buffers that waits deliver.
  std::int64_t delivered = 0;
  /// How many nodes have sizes that are not known.
  std::int64_t unknown = 0;

  friend Entry operator+(const Entry& first, const Entry& then) {
    return {first.all + then.all,
            first.buffers + then.buffers,
            first.rest + then.rest,
            first.seconds + then.seconds,
            first.delivered + then.delivered,
            first.unknown + then.unknown};
  }
};

class PrefixSumTree {
 public:
  explicit PrefixSumTree(const Graph& graph) : graph_(graph) {}

  /// Adds the node at its place in the graph, or changes its entry.
  void set(NodeId node, const Entry& entry);
  /// Before the node leaves its place. It need not be in the tree.
  void erase(NodeId node);

  Entry total() const { return sum(root_); }
  /// Over the nodes that precede `node`.
  Entry before(NodeId node) const;
  /// From `first` to `last`, both included. An absent end is open.
  Entry over(NodeId first, NodeId last) const { return over(root_, first, last); }

 private:
  struct Branch {
    NodeId left, right;
    Entry own, sum;
  };

  Entry sum(NodeId branch) const { return branch ? branches_[branch.index].sum : Entry(); }
  Entry over(NodeId branch, NodeId first, NodeId last) const;
  // These give the new root of the branch.
  NodeId with(NodeId branch, NodeId node);
  NodeId without(NodeId branch, NodeId node);
  NodeId joined(NodeId left, NodeId right);
  NodeId summed(NodeId branch);

  const Graph& graph_;
  /// Indexed by node.
  std::vector<Branch> branches_;
  NodeId root_;
};

}  // namespace regraft::impl
