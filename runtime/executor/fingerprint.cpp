#include "executor/fingerprint.hpp"

#include <algorithm>
#include <array>

#include "ir/text.hpp"

namespace regraft::impl::runtime {
namespace {

std::vector<ValueId> operands_of(const Graph& graph, NodeId node) {
  std::vector<ValueId> values;
  for (const UseId use : graph.operands(node)) values.push_back(graph.value(use));
  return values;
}

/// By value, the parameter that it is computed from alone, or else nothing.
std::vector<std::string> weights(const Graph& graph) {
  std::vector<std::string> owners(graph.value_capacity());
  const auto owner_of = [&](UseId use) { return owners[graph.value(use).index]; };
  for (const NodeId node : graph.nodes()) {
    auto operands = graph.operands(node);
    std::string owner = operands.empty() ? "" : owner_of(operands.front());
    if (graph.op(node).role == Role::param) owner = graph.argument(node, 0).as<std::string>();
    if (!std::ranges::all_of(operands, [&](UseId use) { return owner_of(use) == owner; })) continue;
    for (const ValueId result : graph.results(node)) owners[result.index] = owner;
  }
  return owners;
}

/// By value, whose gradient it becomes, each operand by way of its own result.
std::vector<std::string> gradients(const Graph& graph) {
  std::vector<std::string> owners(graph.value_capacity());
  for (NodeId node = graph.last(); node; node = graph.previous(node)) {
    if (graph.op(node).role == Role::grad) {
      const NodeId target = graph.definition(graph.argument(node, 0).as<ValueId>());
      if (graph.op(target).role != Role::param) continue;
      owners[graph.argument(node, 1).as<ValueId>().index] =
          "the gradient of " + graph.argument(target, 0).as<std::string>();
    } else if (const auto operands = operands_of(graph, node);
               operands.size() == graph.result_count(node)) {
      for (std::size_t i = 0; i < operands.size(); ++i) {
        const std::string& owner = owners[graph.result(node, i).index];
        if (!owner.empty()) owners[operands[i].index] = owner;
      }
    }
  }
  return owners;
}

/// Strides may differ between ranks, and so may the names of symbols.
std::string static_type(const Term& type) {
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr) return "a number";
  const auto show = [](const Term& size) { return size.is<Size>() ? "?" : to_string(size); };
  return concat(tensor->dtype, "[", join(tensor->shape, ", ", show), "]");
}

bool is_on_activations(const List& arguments) {
  const auto* group = arguments.empty() ? nullptr : arguments.back().get<std::string>();
  constexpr auto kGroups = std::to_array<std::string_view>({"model", "ep", "sp", "tp", "pp"});
  return group != nullptr && std::ranges::count(kGroups, *group) > 0;
}

/// The parameter, or its gradient, that a node's operands or results are.
std::string subject(const Graph& graph, NodeId node, const std::vector<std::string>& owners) {
  std::vector<ValueId> values = operands_of(graph, node);
  std::ranges::copy(graph.results(node), std::back_inserter(values));
  const auto owned = std::ranges::find_if(
      values, [&owners](ValueId value) { return !owners[value.index].empty(); });
  return owned == values.end() ? "an activation" : owners[owned->index];
}

/// Whether it computes on rows that have come to their experts. Views and what backward repeats
/// are left out, as they may differ between ranks and change no number.
bool serves_other_ranks(const Graph& graph, NodeId node) {
  const Traits& traits = graph.op(node).traits;
  const auto has_arrived = [&graph](ValueId value) {
    const auto* tensor = graph.type(value).get<TensorType>();
    return tensor != nullptr && !tensor->shape.empty() && tensor->shape[0].is<Size>() &&
           to_string(tensor->shape[0]).starts_with("about(");
  };
  return !traits.view && !traits.async && !traits.waits && !traits.releases &&
         graph.tags(node).get("recomputed").is<None>() &&
         std::ranges::any_of(operands_of(graph, node), has_arrived);
}

std::string numbers_among(const List& arguments) {
  std::string all;
  for (const Term& argument : arguments) {
    if (argument.is<double>() || argument.is<std::int64_t>()) all += ", " + to_string(argument);
  }
  return all;
}

}  // namespace

Fingerprint fingerprint(const Graph& graph, bool backward, std::string_view label) {
  std::vector<std::string> owners = gradients(graph);
  for (std::size_t i = 0; std::string& weight : weights(graph)) {
    if (std::string& owner = owners[i++]; owner.empty()) owner = std::move(weight);
  }
  Fingerprint made;
  for (std::size_t count = 0; const NodeId node : graph.nodes()) {
    const std::size_t place = count++;
    const Operator& op = graph.op(node);
    if (graph.in_backward(node) != backward) continue;
    if (serves_other_ranks(graph, node)) {
      made.phrases.push_back(concat(op.name, " of ", subject(graph, node, owners), label,
                                    " (at the experts", numbers_among(graph.arguments(node)), ")"));
    }
    if (!op.traits.collective) continue;
    const List arguments = graph.arguments(node);
    if (is_on_activations(arguments)) {
      // Experts serve the tokens of all batches, so all ranks must agree on those.
      if (arguments.back() == Term(std::string("ep"))) {
        made.phrases.push_back(concat(op.name, " of ", subject(graph, node, owners), label));
      } else {
        made.on_activations.push_back(concat(op.name, " of an activation", label));
      }
      made.has_fixed_sizes = false;
      continue;
    }
    std::vector<std::string> names;
    std::vector<std::string> details;
    for (const ValueId operand : operands_of(graph, node)) {
      // One value may be the gradient of several parameters, so a result tells best.
      const std::size_t i = details.size();
      const ValueId result = i < graph.result_count(node) ? graph.result(node, i) : operand;
      const std::string& owner =
          owners[owners[result.index].empty() ? operand.index : result.index];
      if (!owner.empty()) names.push_back(owner);
      details.push_back(static_type(graph.type(operand)));
      made.has_fixed_sizes &=
          has_fixed_shape(graph.type(operand)) && op.name != "comm.all_gather_once";
    }
    for (const Term& argument : arguments) {
      if (!holds_values(argument)) details.push_back(to_string(argument));
    }
    made.collectives.emplace_back(place, op.traits.reduces);
    made.phrases.push_back(concat(op.name, " of ", names.empty() ? "an activation" : join(names),
                                  label, " (", join(details), ")"));
  }
  return made;
}

}  // namespace regraft::impl::runtime
