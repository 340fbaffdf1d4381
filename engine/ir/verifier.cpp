#include "ir/verifier.hpp"

#include <algorithm>
#include <set>
#include <vector>

#include "ir/kinds.hpp"
#include "ir/text.hpp"

namespace regraft::impl {
namespace {

using Verdict = std::optional<Violation>;

template <class... Parts>
Violation violation(NodeId node, const Parts&... parts) {
  return {node, concat(parts...)};
}

std::string shown(const Graph& graph, const Term& argument) {
  std::string text = to_string(argument, graph.namer());
  if (const auto* value = argument.get<ValueId>()) text += " : " + to_string(graph.type(*value));
  return text;
}

Verdict verify_grad(const Graph& graph, NodeId node) {
  if (!graph.in_backward(node)) return violation(node, "'grad' belongs after 'backward:'");
  const ValueId target = graph.argument(node, 0).as<ValueId>();
  const NodeId definition = graph.definition(target);
  const Role role = graph.op(definition).role;
  if ((role != Role::param && role != Role::input) || graph.in_backward(definition)) {
    return violation(node, "%", graph.name(target), " is not a parameter or an input of forward");
  }
  if (graph.gradient(target) != node) {
    return violation(node, "%", graph.name(target), " already has a gradient");
  }
  return std::nullopt;
}

/// Forward is what precedes `return`, and backward is what follows the boundary right after it.
Verdict verify_structure(const Graph& graph) {
  NodeId output;
  std::set<std::string> parameters;
  for (const NodeId node : graph.nodes()) {
    const Role role = graph.op(node).role;
    const bool follows_output = output && graph.previous(node) == output;
    if (follows_output != (role == Role::boundary)) {
      return violation(node, follows_output ? "only 'backward:' may follow 'return'"
                                            : "'backward:' must come right after 'return'");
    }
    if (output && (role == Role::output || role == Role::param)) {
      return violation(node, "'", graph.op(node).name, "' belongs in forward");
    }
    if (role == Role::output) output = node;
    if (role == Role::param &&
        !parameters.insert(graph.argument(node, 0).as<std::string>()).second) {
      return violation(node, "parameter ", to_string(graph.argument(node, 0)),
                       " is declared twice");
    }
    if (role != Role::grad && role != Role::constant) continue;
    if (auto fault = role == Role::grad ? verify_grad(graph, node) : verify_constant(graph, node)) {
      return fault;
    }
  }
  if (output) return std::nullopt;
  return violation({}, "graph '", graph.header().name, "' has no 'return'");
}

/// Nothing uses storage after its release, and storage that the caller sees is never released.
Verdict verify_releases(const Graph& graph) {
  if (graph.mutating_nodes() == 0) return std::nullopt;
  enum class State : std::uint8_t { local, visible, released };
  std::vector<ValueId> bases(graph.value_capacity());
  std::vector<State> states(graph.value_capacity());
  for (const NodeId node : graph.nodes()) {
    const Operator& op = graph.op(node);
    for (const UseId use : graph.operands(node)) {
      const std::string_view name = graph.name(graph.value(use));
      State& state = states[bases[graph.value(use).index].index];
      if (state == State::released) return violation(node, "%", name, " is used after its release");
      if (op.traits.releases && state == State::visible) {
        return violation(node, "%", name, " cannot be released: its storage is the caller's");
      }
      if (op.traits.releases) state = State::released;
      if (op.role != Role::call) state = State::visible;
    }
    for (const ValueId value : graph.results(node)) {
      const UseId viewed = aliased_use(graph, value);
      bases[value.index] = viewed ? bases[graph.value(viewed).index] : value;
      if (op.role != Role::call) states[value.index] = State::visible;
    }
  }
  return std::nullopt;
}

}  // namespace

Verdict verify_constant(const Graph& graph, NodeId node) {
  const Term elements = graph.argument(node, 0);
  if (!graph.operands(node).empty()) return violation(node, "a constant cannot hold values");
  const auto* tensor = graph.type(graph.result(node)).get<TensorType>();
  if (tensor == nullptr) return std::nullopt;
  Size count(1);
  for (const Term& size : tensor->shape) count = count * to_size(size).value_or(Size());
  const auto* items = elements.get<List>();
  if (items != nullptr && count == Size(std::ssize(*items)) &&
      std::ranges::all_of(*items, is_number)) {
    return std::nullopt;
  }
  return violation(node, "this constant needs a flat list of ", count.text(), " numbers");
}

Verdict verify_results(const Graph& graph, NodeId node, const Dialects& dialects) {
  const Operator& op = graph.op(node);
  if (!op.variadic() && graph.result_count(node) != op.results.size()) {
    return violation(node, op.name, " gives ", counted(op.results.size(), "result"), ", not ",
                     graph.result_count(node));
  }
  for (const ValueId value : graph.results(node)) {
    const Term& type = graph.type(value);
    if (const auto fault = type_fault(type, dialects)) return violation(node, *fault);
    const Kind& kind = op.result_kind(graph.result_index(value));
    const bool checked = !type.is<None>() && (!op.variadic() || op.results.size() == 1);
    const bool number_for_tensor = kind.base.name == "Tensor" && is_number_type(type);
    if (checked && (number_for_tensor || !type_fits(kind, type))) {
      return violation(node, op.name, " gives ", to_string(kind), ", not ", to_string(type));
    }
  }
  return std::nullopt;
}

Verdict verify_signature(const Graph& graph, NodeId node, const Dialects& dialects) {
  const Operator& op = graph.op(node);
  for (std::size_t i = 0; i < op.parameters.size(); ++i) {
    const Parameter& parameter = op.parameters[i];
    const Term argument = graph.argument(node, i);
    if (fits(parameter.kind, argument, graph, dialects)) continue;
    return Violation{node,
                     concat("argument '", parameter.name, "' of ", op.name, " takes ",
                            to_string(parameter.kind), ", not ", shown(graph, argument)),
                     i};
  }
  return verify_results(graph, node, dialects);
}

Verdict verify_operands(const Graph& graph, NodeId node) {
  const Operator& op = graph.op(node);
  for (const UseId use : graph.operands(node)) {
    const NodeId definition = graph.definition(graph.value(use));
    const auto fail = [&](std::string_view cause) {
      return violation(node, describe(graph, definition), cause);
    };
    if (graph.erased(definition)) return fail(" is used but no longer defined");
    if (!graph.precedes(definition, node)) return fail(" is used before its definition");
    if (graph.op(definition).traits.async != op.traits.waits) {
      return fail(op.traits.waits ? " is already finished, so there is nothing to wait for"
                                  : " is read before its wait");
    }
  }
  const auto waited_once = [&graph](ValueId value) { return graph.single_use(value); };
  if (op.traits.async && !std::ranges::all_of(graph.results(node), waited_once)) {
    return violation(node, describe(graph, node), " must have exactly one use, its wait");
  }
  return std::nullopt;
}

Verdict verify_gradients(const Graph& graph) {
  for (NodeId node = graph.boundary(); node; node = graph.next(node)) {
    if (graph.op(node).role != Role::grad) continue;
    const Term target = graph.argument(node, 0);
    const Term gradient = graph.argument(node, 1);
    if (!same_type(graph.type(target.as<ValueId>()), graph.type(gradient.as<ValueId>()))) {
      return violation(node, "the gradient ", shown(graph, gradient), " does not have the type of ",
                       shown(graph, target));
    }
  }
  return std::nullopt;
}

Verdict verify(const Graph& graph, const Dialects& dialects) {
  for (const NodeId node : graph.nodes()) {
    if (auto fault = verify_signature(graph, node, dialects)) return fault;
    if (auto fault = verify_operands(graph, node)) return fault;
  }
  if (auto fault = verify_structure(graph)) return fault;
  if (auto fault = verify_gradients(graph)) return fault;
  return verify_releases(graph);
}

}  // namespace regraft::impl
