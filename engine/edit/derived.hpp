// A fact about each value that follows from the same fact about its operands. It is found on
// demand and remembered, so whoever edits the graph must say what to forget.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <optional>
#include <vector>

#include "ir/graph.hpp"

namespace regraft::impl {

class Derived {
 public:
  explicit Derived(const Graph& graph) : graph_(graph) {}

  /// `evident` gives the fact where no operand has a say, and `derive` gives it elsewhere.
  Term of(ValueId value, const auto& evident, const auto& derive) {
    if (std::optional<Term> known = evident(value)) return *std::move(known);
    // Operands come first, on an explicit stack, as a chain can be as long as the graph.
    std::vector<ValueId> pending{value};
    while (!pending.empty()) {
      const ValueId next = pending.back();
      if (facts_.contains(next)) {
        pending.pop_back();
        continue;
      }
      for (const UseId use : graph_.operands(graph_.definition(next))) {
        const ValueId operand = graph_.value(use);
        if (!facts_.contains(operand) && !evident(operand)) pending.push_back(operand);
      }
      if (pending.back() != next) continue;
      Term found = derive(next);
      facts_.emplace(next, std::move(found));
    }
    return facts_.at(value);
  }

  /// After one of the node's operands, or a type of its, has changed.
  void forget(NodeId node) {
    if (facts_.empty()) return;
    std::vector<NodeId> pending{node};
    while (!pending.empty()) {
      const NodeId next = pending.back();
      pending.pop_back();
      for (const ValueId result : graph_.results(next)) {
        if (facts_.erase(result) == 0) continue;  // then nothing was derived from it either
        for (const UseId use : graph_.uses(result)) pending.push_back(graph_.user(use));
      }
    }
  }

 private:
  const Graph& graph_;
  boost::unordered_flat_map<ValueId, Term> facts_;
};

}  // namespace regraft::impl
