// The types of new nodes, and the strides of all values.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <functional>
#include <optional>
#include <span>

#include "rewrite/evaluator.hpp"

namespace regraft {

/// A host's way to find the result types of a call. It gives nothing for an operator that it does
/// not know, and throws a `Refusal` for arguments that the operator rejects.
using TypeOracle = std::function<std::optional<List>(const Graph&, const Operator&, const List&)>;

class Typing {
 public:
  /// `rules` is indexed by operator id.
  Typing(const Graph& graph, const Dialects& dialects, std::span<const TypeRule> rules,
         const TypeOracle& oracle);
  Typing(const Typing&) = delete;
  Typing& operator=(const Typing&) = delete;

  /// The result types from the dialect, else from the host, else from the annotation, if any of
  /// them knows. Throws a `Refusal` if the call is ill typed.
  std::optional<List> infer(const Operator& op, const List& arguments,
                            const std::optional<Term>& annotation);

  /// A list of sizes, or unknown. Where the graph does not record them, they are inferred from the
  /// operands and remembered.
  Term strides(ValueId value);
  bool remembers_strides() const { return !inferred_.empty(); }
  void forget_strides() { inferred_.clear(); }

 private:
  const TypeRule* rule_for(const Operator& op) const;
  Term apply(const TypeRule& rule, const Code& code, List arguments) const;
  Term infer_strides(const Operator& op, List arguments, const Term& type) const;
  Term with_strides(const Operator& op, const List& arguments, const Term& type) const;
  std::optional<Term> settled_strides(ValueId value) const;

  const Graph& graph_;
  std::span<const TypeRule> rules_;
  const TypeOracle& oracle_;
  Evaluator evaluator_;
  boost::unordered_flat_map<ValueId, Term> inferred_;
};

}  // namespace regraft
