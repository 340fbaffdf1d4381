#include "edit/typing.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "analysis/shapes.hpp"
#include "edit/refusal.hpp"
#include "ir/partial_types.hpp"

namespace regraft::impl {
namespace {

List as_list(const Term& types) { return types.is<List>() ? types.as<List>() : List{types}; }

std::string shown(const Graph& graph, const List& arguments) {
  return join(arguments, ", ", [&graph](const Term& argument) {
    return to_string(argument.is<ValueId>() ? graph.type(argument.as<ValueId>()) : argument,
                     graph.namer());
  });
}

/// Whether any of these types, or of these values', has unknown strides.
bool any_vague(const Graph& graph, const List& terms) {
  return std::ranges::any_of(terms, [&graph](const Term& term) {
    if (const auto* items = term.get<List>()) return any_vague(graph, *items);
    const Term& type = term.is<ValueId>() ? graph.type(term.as<ValueId>()) : term;
    return type.is<TensorType>() && type.as<TensorType>().strides.is<Unknown>();
  });
}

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

Typing::Typing(EvalContext context, std::span<const TypeRule> rules, const Oracle& oracle)
    : graph_(context.graph), rules_(rules), oracle_(oracle), evaluator_(std::move(context)) {}

std::optional<List> Typing::infer(const Operator& op, const List& arguments,
                                  const Term* annotation) {
  const bool asks_first = !oracle_.is_last_resort;
  if (auto told = from_dialect(op, arguments)) {
    List types = with_strides(op, arguments, *std::move(told));
    // The host may know strides that depend on its kernels, or on how it takes an operator apart.
    const bool could_tell = graph_.header().stage != Stage::step || !any_vague(graph_, arguments);
    if (!asks_first || !could_tell || !any_vague(graph_, types)) return types;
    const List known = from_host(op, arguments).value_or(types);
    return std::ranges::equal(known, types, same_type) ? known : types;
  }
  const TypeRule* rule = rule_for(op);
  const bool has_rule = rule != nullptr && rule->type;
  std::optional<List> types = asks_first ? from_host(op, arguments) : std::nullopt;
  if (!types && annotation != nullptr) types = as_list(*annotation);
  if (!has_rule) {
    if (!types) types = declared_types(op);
    return types || asks_first ? types : from_host(op, arguments);
  }
  if (!types && !asks_first && patient_) types = from_host(op, arguments);
  if (!types) refuse(op.name, " has no provable type for (", shown(graph_, arguments), ")");
  return op.traits.strided ? with_strides(op, arguments, *std::move(types)) : types;
}

std::optional<List> Typing::from_dialect(const Operator& op, const List& arguments) {
  const TypeRule* rule = rule_for(op);
  if (rule == nullptr) return std::nullopt;
  const Term accepted = rule->condition ? apply(*rule, *rule->condition, arguments) : true;
  if (accepted == Term(false) || (accepted != Term(true) && !rule->type))
    refuse(op.name, " does not accept (", shown(graph_, arguments), ")");
  if (accepted != Term(true) || !rule->type) return std::nullopt;
  List types = as_list(apply(*rule, *rule->type, arguments));
  if (std::ranges::any_of(types, &Term::is<Unknown>)) return std::nullopt;
  return types;
}

std::optional<List> Typing::from_host(const Operator& op, const List& arguments) const {
  return oracle_.types && op.role == Role::call ? oracle_.types(graph_, op, arguments)
                                                : std::nullopt;
}

Term Typing::inferred_type(ValueId value) {
  const NodeId node = graph_.definition(value);
  const Operator& op = graph_.op(node);
  const Term& own = graph_.type(value);
  if (op.role != Role::call || !is_partial(own)) return own;
  try {
    const List arguments = graph_.arguments(node);
    const TypeRule* rule = rule_for(op);
    const auto types =
        rule != nullptr && rule->type ? from_dialect(op, arguments) : from_host(op, arguments);
    const std::size_t index = graph_.result_index(value);
    if (!types || index >= types->size() || !compatible((*types)[index], own)) return own;
    return sharpened((*types)[index], own);
  } catch (const Refusal&) {
    return own;
  } catch (const ArithmeticFault&) {
    return own;
  }
}

List Typing::with_strides(const Operator& op, const List& arguments, List types) {
  for (Term& type : types) type = with_strides(op, arguments, type);
  return types;
}

Term Typing::axes(NodeId node) {
  const TypeRule* rule = rule_for(graph_.op(node));
  if (rule == nullptr || !rule->axes) return Unknown();
  List frame = graph_.arguments(node);
  frame.emplace_back(result_list(graph_, node));
  const bool repeatable = !rule->inspects && known_axes_.select(graph_.op(node), frame);
  if (const List* known = repeatable ? known_axes_.types() : nullptr) return known->front();
  frame.emplace_back(graph_.arguments(node));
  frame.resize(rule->frame_size);
  Term found = Evaluator(evaluator_.context()).evaluate(*rule->axes, frame);
  if (repeatable && !holds_values(found)) known_axes_.remember(List{found});
  return found;
}

bool Typing::types_suffice(const Operator& op) const {
  const TypeRule* rule = rule_for(op);
  return rule != nullptr && rule->type && !rule->inspects &&
         (graph_.header().exact_strides || !op.traits.strided);
}

Term Typing::strides(ValueId value) {
  const auto derive = [this](ValueId next) {
    const NodeId node = graph_.definition(next);
    return infer_strides(graph_.op(node), graph_.arguments(node), graph_.type(next));
  };
  return inferred_.of(value, [this](ValueId next) { return evident_strides(next); }, derive);
}

bool Typing::tells_strides(const Operator& op) const {
  return rule_for(op) != nullptr && rule_for(op)->strides;
}

bool Typing::strides_may_follow(const Operator& op) const {
  return !tells_strides(op) || rule_for(op)->strides_inspect;
}

bool Typing::sees_storage(const Operator& op) const {
  const TypeRule* rule = rule_for(op);
  return op.traits.strided && (rule == nullptr || !rule->type);
}

// They are apart if their chains of views fork at one value whose elements are all distinct, into
// views that cover different ranges of one dimension.
bool Typing::apart(ValueId a, ValueId b) {
  const std::vector<ValueId> left = views_above(a);
  const std::vector<ValueId> right = views_above(b);
  const auto fork = std::ranges::find_first_of(left, right);
  if (fork == left.end() || fork == left.begin() || *fork == b) return false;
  const auto first = region(*(fork - 1));
  const auto second = region(*(std::ranges::find(right, *fork) - 1));
  if (!first || !second || (*first)[0] != (*second)[0]) return false;
  const auto* whole = graph_.type(*fork).get<TensorType>();
  const Term steps = strides(*fork);
  if (whole == nullptr || !steps.is<List>() || !overlap_free({whole->shape, steps.as<List>()}))
    return false;
  return ((*second)[1] - (*first)[2]).provably_nonnegative() ||
         ((*first)[1] - (*second)[2]).provably_nonnegative();
}

/// The value, and those that it lies within, innermost first.
std::vector<ValueId> Typing::views_above(ValueId value) const {
  constexpr std::size_t kLongestChain = 32;
  std::vector<ValueId> chain{value};
  while (const UseId use = aliased_use(graph_, chain.back())) {
    if (chain.size() == kLongestChain || sees_storage(graph_.op(graph_.user(use)))) break;
    chain.push_back(graph_.value(use));
  }
  return chain;
}

/// The dimension, start and end of the part of its operand that a view covers.
std::optional<std::array<Size, 3>> Typing::region(ValueId view) {
  const NodeId node = graph_.definition(view);
  const TypeRule* rule = rule_for(graph_.op(node));
  if (rule == nullptr || !rule->region) return std::nullopt;
  List arguments = graph_.arguments(node);
  arguments.emplace_back(static_cast<std::int64_t>(graph_.result_index(view)));
  const Term covered = apply(*rule, *rule->region, std::move(arguments));
  std::array<Size, 3> bounds;
  if (!covered.is<List>() || covered.as<List>().size() != bounds.size()) return std::nullopt;
  for (std::size_t i = 0; i < bounds.size(); ++i) {
    const auto bound = to_size(known_size(graph_, covered.as<List>()[i]));
    if (!bound) return std::nullopt;
    bounds.at(i) = *bound;
  }
  return bounds;
}

const TypeRule* Typing::rule_for(const Operator& op) const {
  return op.id < rules_.size() ? &rules_[op.id] : nullptr;
}

Term Typing::apply(const TypeRule& rule, const Code& code, List arguments) {
  evaluator_.restart();
  arguments.resize(rule.frame_size);
  return evaluator_.evaluate(code, arguments);
}

Term Typing::infer_strides(const Operator& op, List arguments, const Term& type) {
  const TypeRule* rule = rule_for(op);
  if (rule == nullptr || !rule->strides || !type.is<TensorType>()) return Unknown();
  arguments.push_back(type);
  Term found = apply(*rule, *rule->strides, std::move(arguments));
  const auto* steps = found.get<List>();
  const bool complete =
      steps != nullptr && steps->size() == type.as<TensorType>().shape.size() &&
      std::ranges::all_of(*steps, [](const Term& s) { return to_size(s).has_value(); });
  return complete ? found : Unknown();
}

/// The type with the strides that the graph should record for it.
Term Typing::with_strides(const Operator& op, const List& arguments, const Term& type) {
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

std::optional<Term> Typing::evident_strides(ValueId value) const {
  const auto* tensor = graph_.type(value).get<TensorType>();
  if (tensor == nullptr) return Unknown();
  if (!tensor->strides.is<None>()) return tensor->strides;
  if (graph_.header().exact_strides || graph_.op(graph_.definition(value)).role != Role::call) {
    return contiguous_strides(tensor->shape);
  }
  return std::nullopt;
}

}  // namespace regraft::impl
