// Remembers the result types of calls that were found well typed. A graph repeats few kinds of
// call, so most firings need not evaluate a type rule.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <span>
#include <vector>

#include "ir/graph.hpp"

namespace regraft::impl {

class TypedCalls {
 public:
  explicit TypedCalls(const Graph& graph) : graph_(graph) {}

  /// Makes this the current call. Gives false if it holds a rare literal, and so is not kept.
  bool select(const Operator& op, std::span<const Term> arguments);

  /// The current call's result types, or null.
  const List* types() const {
    const auto known = types_.find(call_);
    return known == types_.end() ? nullptr : &known->second;
  }
  /// Keeps the node's result types for the current call.
  void remember(NodeId node);
  /// Or anything else that follows from the call's types and literals.
  void remember(List answer) { types_[call_] = std::move(answer); }

 private:
  const Graph& graph_;
  /// All that the current call's typing can depend on.
  std::vector<std::int64_t> call_;
  boost::unordered_flat_map<std::vector<std::int64_t>, List> types_;
};

}  // namespace regraft::impl
