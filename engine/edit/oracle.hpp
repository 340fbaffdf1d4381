// What a host can tell of operators, where their dialects are silent.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "ir/module.hpp"

namespace regraft::impl {

struct Oracle {
  /// The result types of a call. It gives nothing for an operator that it does not know, and throws
  /// a `Refusal` for arguments that the operator rejects.
  std::function<std::optional<List>(const Graph&, const Operator&, const List&)> types = {};
  /// Runs a graph that has no inputs, and gives a flat list of the elements of each output, or
  /// nothing if it cannot.
  std::function<std::optional<List>(const Module&)> evaluate = {};
  /// Asking for types takes long, so it comes after a rule's annotation.
  bool is_last_resort = false;
};

/// A file with one graph that makes the call and returns its results. An operand is a constant
/// there if `elements` gives a list for it, and else an input. The tags of `return`, which speak of
/// the whole graph, are kept.
Module excerpt(const Graph& graph, const Operator& op, const List& arguments, const List& types,
               std::shared_ptr<const Dialects> dialects,
               const std::function<Term(ValueId)>& elements);

/// The excerpt of a call whose result types are wanted. Operands that are constants stay so.
Module untyped_excerpt(const Graph& graph, const Operator& op, const List& arguments,
                       std::shared_ptr<const Dialects> dialects);

}  // namespace regraft::impl
