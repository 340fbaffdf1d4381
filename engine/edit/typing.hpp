// What the dialects' type rules say: the types of new nodes, the strides of all values, and which
// views of one storage are apart.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "edit/derived.hpp"
#include "edit/oracle.hpp"
#include "edit/typed_calls.hpp"
#include "eval/evaluator.hpp"

namespace regraft::impl {

class Typing {
 public:
  /// `rules` is indexed by operator id.
  Typing(EvalContext context, std::span<const TypeRule> rules, const Oracle& oracle);
  Typing(const Typing&) = delete;
  Typing& operator=(const Typing&) = delete;

  /// The result types from the dialect, else from the host, else from the annotation, if any of
  /// them knows. Throws a `Refusal` if the call is ill typed.
  std::optional<List> infer(const Operator& op, const List& arguments, const Term* annotation);
  /// Nothing where the dialect has no rule, or its rule no answer.
  std::optional<List> from_dialect(const Operator& op, const List& arguments);
  /// Whether a call that its type rule has no answer for is worth the wait for a slow host.
  void set_patient(bool patient) { patient_ = patient; }
  /// The type that a value has, with what the dialect or the host can add to it.
  Term inferred_type(ValueId value);
  /// The given types, which are trusted, with the strides that the dialect infers for them.
  List with_strides(const Operator& op, const List& arguments, List types);
  /// What the operator's `axes` gives for the node, or unknown.
  Term axes(NodeId node);
  /// Whether `infer` depends on nothing but the arguments' types and literals.
  bool types_suffice(const Operator& op) const;

  /// A list of sizes, or unknown. Where the graph does not record them, they are inferred from the
  /// operands and remembered.
  Term strides(ValueId value);
  /// After the strides of one of the node's operands may have changed.
  void forget_strides(NodeId node) { inferred_.forget(node); }
  /// Whether the dialect says what strides the operator gives, and whether those may then follow
  /// its operands'.
  bool tells_strides(const Operator& op) const;
  bool strides_may_follow(const Operator& op) const;

  /// Whether the operator may see its operand's storage beyond the elements:
  /// it depends on strides, and no type rule says how.
  bool sees_storage(const Operator& op) const;

  /// Whether two values of one storage provably have no element in common.
  bool apart(ValueId a, ValueId b);

 private:
  const TypeRule* rule_for(const Operator& op) const;
  std::optional<List> from_host(const Operator& op, const List& arguments) const;
  Term apply(const TypeRule& rule, const Code& code, List arguments);
  Term infer_strides(const Operator& op, List arguments, const Term& type);
  Term with_strides(const Operator& op, const List& arguments, const Term& type);
  std::optional<Term> evident_strides(ValueId value) const;
  std::vector<ValueId> views_above(ValueId value) const;
  std::optional<std::array<Size, 3>> region(ValueId view);

  const Graph& graph_;
  std::span<const TypeRule> rules_;
  const Oracle& oracle_;
  bool patient_ = false;
  Evaluator evaluator_;
  Derived inferred_{graph_};
  TypedCalls known_axes_{graph_};
};

}  // namespace regraft::impl
