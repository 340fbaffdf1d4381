#include "edit/elements.hpp"

#include <algorithm>
#include <utility>

#include "analysis/alias_analysis.hpp"
#include "analysis/shapes.hpp"
#include "edit/refusal.hpp"

namespace regraft::impl {
namespace {

/// How many elements a value of the type has, if they are few.
std::optional<std::int64_t> small_count(const Term& type) {
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr) return std::nullopt;
  std::int64_t count = 1;
  for (const Term& size : tensor->shape) {
    const auto* number = size.get<std::int64_t>();
    if (number == nullptr || *number > Elements::kMost) return std::nullopt;
    count *= *number;
    if (count > Elements::kMost) return std::nullopt;
  }
  return count;
}

bool overlaps(const Term& type) {
  const auto* tensor = type.get<TensorType>();
  return tensor != nullptr && tensor->strides.is<List>() &&
         !overlap_free({tensor->shape, tensor->strides.as<List>()});
}

bool all_numbers(const Term& elements) {
  return elements.is<List>() && std::ranges::all_of(elements.as<List>(), is_number);
}

bool fills(const Term& elements, const Term& type) {
  const auto is_element = [](const Term& item) {
    return is_number(item) || item.is<Size>() || item.is<Unknown>();
  };
  return elements.is<List>() && std::ssize(elements.as<List>()) == small_count(type) &&
         std::ranges::all_of(elements.as<List>(), is_element);
}

}  // namespace

Elements::Elements(EvalContext context, std::span<const TypeRule> rules, const Oracle& oracle)
    : context_(std::move(context)), graph_(context_.graph), rules_(rules), oracle_(oracle) {}

Term Elements::of(ValueId value) {
  const auto derive = [this](ValueId next) {
    const Term told = from_dialect(next);
    const Term computed = all_numbers(told) ? told : from_host(next);
    return computed.is<Unknown>() ? told : computed;
  };
  return known_.of(value, [this](ValueId next) { return evident(next); }, derive);
}

Term Elements::stored(const Operator& constant, const Term& given, const Term& type) const {
  if (constant.id >= rules_.size() || !type.is<TensorType>() || !all_numbers(given)) return given;
  const TypeRule& rule = rules_[constant.id];
  if (!rule.elements) return given;
  List frame{given, type};
  frame.resize(rule.frame_size);
  Term found = Evaluator(context_).evaluate(*rule.elements, frame);
  if (!all_numbers(found))
    refuse("a constant of the type ", to_string(type), " cannot hold ", to_string(given));
  return found;
}

std::optional<Term> Elements::evident(ValueId value) const {
  if (!context_.aliasing->writes(value).empty()) return Unknown();
  const NodeId node = graph_.definition(value);
  const Operator& op = graph_.op(node);
  if (op.role == Role::constant) {
    if (overlaps(graph_.type(value))) return Unknown();
    const Term given = graph_.argument(node, 0);
    return given.is<List>() ? given : Term(List{given});
  }
  if (!op.removable() || op.traits.collective || !op.traits.reads.empty() ||
      !small_count(graph_.type(value))) {
    return Unknown();
  }
  return std::nullopt;
}

Term Elements::from_dialect(ValueId value) const try {
  const NodeId node = graph_.definition(value);
  const std::uint32_t op = graph_.op(node).id;
  if (op >= rules_.size()) return Unknown();
  const TypeRule& rule = rules_[op];
  if (!rule.elements) return Unknown();
  List frame = graph_.arguments(node);
  frame.push_back(graph_.type(value));
  frame.resize(rule.frame_size);
  const Term found = Evaluator(context_).evaluate(*rule.elements, frame);
  return fills(found, graph_.type(value)) ? found : Unknown();
} catch (const ArithmeticFault&) {
  return Unknown();
}

Term Elements::from_host(ValueId value) {
  const NodeId node = graph_.definition(value);
  const List arguments = graph_.arguments(node);
  const auto is_known = [this](UseId use) { return all_numbers(of(graph_.value(use))); };
  // The host gets the operands' elements, but not their places in storage.
  const Operator& op = graph_.op(node);
  const bool sees_storage = op.traits.strided && (op.id >= rules_.size() || !rules_[op.id].type);
  if (!oracle_.evaluate || sees_storage || std::ranges::any_of(arguments, &Term::is<GraphName>) ||
      !std::ranges::all_of(graph_.operands(node), is_known)) {
    return Unknown();
  }
  List types;
  for (const ValueId result : graph_.results(node)) types.push_back(graph_.type(result));
  const auto outputs =
      oracle_.evaluate(excerpt(graph_, op, arguments, types, context_.module->dialects,
                               [this](ValueId operand) { return of(operand); }));
  if (!outputs || outputs->size() != types.size()) return Unknown();
  const Term& found = (*outputs)[graph_.result_index(value)];
  return fills(found, graph_.type(value)) ? found : Unknown();
}

}  // namespace regraft::impl
