// The record of one firing's edits: enough to check them, and to take them back.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ir/graph.hpp"

namespace regraft::impl {

struct Journal {
  template <class Subject, class State>
  struct Change {
    Subject subject;
    State before;
  };
  struct Retyping : Change<ValueId, Term> {
    /// Nodes from this index on were built for the new type.
    std::size_t first_aware;
  };

  /// The classes of effects that the rule declares it changes.
  std::span<const std::string> changes;
  /// The nodes that the rule's patterns matched.
  std::vector<NodeId> matched;
  /// Nodes from this index on are new.
  std::size_t first_new = 0;

  std::vector<NodeId> created;
  /// The earliest and the latest in the graph of the first `placed` of those.
  NodeId earliest, latest;
  std::size_t placed = 0;
  /// Results of cloned nodes, each with its copy.
  std::vector<std::pair<ValueId, ValueId>> copies;
  /// These are erased only when the firing is committed.
  std::vector<NodeId> doomed;
  /// By node, whether it is among those.
  std::vector<bool> doom;
  std::vector<Change<UseId, ValueId>> redirected;
  /// With the node that followed it.
  std::vector<Change<NodeId, NodeId>> moved;
  std::vector<Retyping> retyped;
  /// Results of calls whose types were inferred again.
  std::vector<Change<ValueId, Term>> reinferred;
  std::vector<Change<NodeId, Tags>> tagged;
  /// Each replaced value with the new one that takes its name.
  std::vector<std::pair<ValueId, ValueId>> heirs;
  /// After the commit: the doomed nodes, and those that the firing left unused.
  std::vector<NodeId> erased;

  bool declares(std::string_view change) const { return std::ranges::count(changes, change) > 0; }
  bool is_new(NodeId node) const { return node.index >= first_new; }
  bool is_doomed(NodeId node) const { return node.index < doom.size() && doom[node.index]; }
  bool empty() const {
    return created.empty() && doomed.empty() && redirected.empty() && moved.empty() &&
           retyped.empty() && reinferred.empty() && tagged.empty();
  }
};

}  // namespace regraft::impl
