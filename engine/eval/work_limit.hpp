// What all rules together may do to one graph, so that rewriting ends soon whatever they say.
//
// Work is counted in steps and not in time, so every machine and every rank stops at the same
// place.
#pragma once

#include <cstddef>

#include "ir/graph.hpp"

namespace regraft::impl {

struct Rule;

/// The size of a term as it is printed: a part that it shares counts each time.
struct Bulk {
  /// Items and characters.
  std::size_t parts = 0;
  std::size_t depth = 0;
};

/// Stops counting soon after `most` parts.
Bulk bulk_of(const Term& term, std::size_t most);

/// Each limit is a `Fault` of the rule that is at work when it is passed.
class WorkLimit {
 public:
  /// The limits follow from the graph's size now.
  explicit WorkLimit(const Graph& graph);

  void hand_to(const Rule& rule) { rule_ = &rule; }

  void spend(std::size_t steps) {
    spent_ += steps;
    if (spent_ > most_steps_) overspent();
  }
  std::size_t spent() const { return spent_; }

  /// After the graph has gained a node.
  void add_node(NodeId node);
  /// Before a node gets `tags`, among which `name` has the new `value`.
  void add_tag(const Tags& tags, std::string_view name, const Term& value);

 private:
  void overspent() const;

  const Graph& graph_;
  std::size_t most_steps_, most_nodes_;
  std::size_t spent_ = 0;
  const Rule* rule_ = nullptr;
};

}  // namespace regraft::impl
