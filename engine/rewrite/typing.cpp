#include "rewrite/typing.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "analysis/shapes.hpp"
#include "rewrite/refusal.hpp"

namespace regraft {
namespace {

List as_list(const Term& types) { return types.is<List>() ? types.as<List>() : List{types}; }

/// The result types, where the signature alone settles them, as in `-> i32` or `-> ()`.
std::optional<List> declared_types(const Operator& op) {
  List types;
  for (const Kind& kind : op.results) {
    const std::string& name = kind.base.name;
    if (kind.list || kind.optional || name == "Tensor" || name == "Scalar" || name == "Any") {
      return std::nullopt;
    }
    types.emplace_back(kind.base);
  }
  return types;
}

}  // namespace

Typing::Typing(const Graph& graph, const Dialects& dialects, std::span<const TypeRule> rules,
               const TypeOracle& oracle)
    : graph_(graph),
      rules_(rules),
      oracle_(oracle),
      evaluator_({graph, dialects, [this](ValueId value) { return strides(value); }}) {}

std::optional<List> Typing::infer(const Operator& op, const List& arguments,
                                  const std::optional<Term>& annotation) {
  const TypeRule* rule = rule_for(op);
  if (rule != nullptr && rule->condition &&
      apply(*rule, *rule->condition, arguments) != Term(true)) {
    refuse(op.name, " does not accept these arguments");
  }
  if (rule != nullptr && rule->type) {
    List types = as_list(apply(*rule, *rule->type, arguments));
    if (std::ranges::any_of(types, &Term::is<Unknown>)) {
      refuse(op.name, " has no provable type for these arguments");
    }
    for (Term& type : types) type = with_strides(op, arguments, type);
    return types;
  }
  if (auto types = oracle_ ? oracle_(graph_, op, arguments) : std::nullopt) return types;
  return annotation ? as_list(*annotation) : declared_types(op);
}

Term Typing::strides(ValueId value) {
  // Operands come first, on an explicit stack, as a chain of views can be as long as the graph.
  std::vector<ValueId> pending{value};
  while (!pending.empty()) {
    const ValueId next = pending.back();
    if (settled_strides(next)) {
      pending.pop_back();
      continue;
    }
    const NodeId node = graph_.definition(next);
    for (const UseId use : graph_.operands(node)) {
      if (!settled_strides(graph_.value(use))) pending.push_back(graph_.value(use));
    }
    if (pending.back() != next) continue;
    Term found = infer_strides(graph_.op(node), graph_.arguments(node), graph_.type(next));
    inferred_.emplace(next, std::move(found));
  }
  return settled_strides(value).value_or(Unknown());
}

const TypeRule* Typing::rule_for(const Operator& op) const {
  return op.id < rules_.size() ? &rules_[op.id] : nullptr;
}

Term Typing::apply(const TypeRule& rule, const Code& code, List arguments) const {
  arguments.resize(rule.frame_size);
  return evaluator_.evaluate(code, arguments);
}

Term Typing::infer_strides(const Operator& op, List arguments, const Term& type) const {
  const TypeRule* rule = rule_for(op);
  if (rule == nullptr || !rule->strides) return Unknown();
  arguments.push_back(type);
  Term found = apply(*rule, *rule->strides, std::move(arguments));
  const auto* steps = found.get<List>();
  const bool complete =
      steps != nullptr && steps->size() == type.as<TensorType>().shape.size() &&
      std::ranges::all_of(*steps, [](const Term& s) { return to_size(s).has_value(); });
  return complete ? found : Unknown();
}

/// The type with the strides that the graph should record for it.
Term Typing::with_strides(const Operator& op, const List& arguments, const Term& type) const {
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr) return type;
  const bool recorded = graph_.header().exact_strides;
  Term found = recorded || op.traits.strided ? infer_strides(op, arguments, type) : Term();
  if (op.traits.strided && found.is<Unknown>()) {
    refuse(op.name, " may not work on the strides of its argument");
  }
  const auto* steps = found.get<List>();
  if (!recorded ||
      (steps && same_strides(tensor->shape, *steps, contiguous_strides(tensor->shape)))) {
    found = None();
  }
  return found == tensor->strides ? type
                                  : TensorType{tensor->dtype, tensor->shape, tensor->device, found};
}

std::optional<Term> Typing::settled_strides(ValueId value) const {
  const auto* tensor = graph_.type(value).get<TensorType>();
  if (tensor == nullptr) return Unknown();
  if (!tensor->strides.is<None>()) return tensor->strides;
  if (graph_.header().exact_strides || graph_.op(graph_.definition(value)).role != Role::call) {
    return contiguous_strides(tensor->shape);
  }
  const auto found = inferred_.find(value);
  return found == inferred_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace regraft
