#include "runtime/program.hpp"

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/text.hpp"
#include "runtime/literals.hpp"
#include "runtime/routine.hpp"
#include "syntax/diagnostic.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::runtime {
namespace {

/// The values that forward defines and backward uses.
std::vector<ValueId> saved_values(const Graph& graph) {
  std::vector<ValueId> saved;
  const auto late = [&graph](UseId use) { return graph.in_backward(graph.user(use)); };
  for (const NodeId node : graph.nodes()) {
    if (node == graph.boundary()) break;
    for (const ValueId value : graph.results(node)) {
      if (std::ranges::any_of(graph.uses(value), late)) saved.push_back(value);
    }
  }
  return saved;
}

/// Marks each register dead after the instruction that reads it last, walking backwards.
void plan_lifetimes(Routine& routine) {
  std::vector<bool> needed(routine.registers);
  std::vector<Register> first_seen;
  const auto note = [&](const auto& self, const Operand& operand) -> void {
    if (operand.source && !needed[*operand.source]) {
      needed[*operand.source] = true;
      first_seen.push_back(*operand.source);
    }
    for (const Operand& item : operand.items) self(self, item);
  };
  for (const Operand& output : routine.outputs) note(note, output);
  for (Instruction& instruction : routine.instructions | std::views::reverse) {
    first_seen.clear();
    for (const Destination& result : instruction.results) note(note, {result.target});
    for (const Operand& operand : instruction.operands) note(note, operand);
    instruction.dead = first_seen;
  }
  for (const Destination& input : routine.inputs) {
    if (!needed[input.target]) routine.unread.push_back(input.target);
  }
}

class Lowering {
 public:
  Lowering(const Module& module, const Graph& graph, ProgramOptions options)
      : module_(module), graph_(graph), options_(options) {}

  std::shared_ptr<const Routine> lower(bool backward, const std::vector<ValueId>& saved) const {
    Routine routine;
    routine.registers = graph_.value_capacity();
    for (const ValueId value : saved) {
      if (backward) routine.inputs.push_back(destination(value, false));
    }
    std::size_t position = 0;
    for (const NodeId node : graph_.nodes()) {
      if (graph_.in_backward(node) == backward) add(routine, node, position);
      ++position;
    }
    for (const ValueId value : saved) {
      if (!backward) routine.outputs.push_back(operand(value));
    }
    plan_lifetimes(routine);
    return std::make_shared<const Routine>(std::move(routine));
  }

 private:
  void add(Routine& routine, NodeId node, std::size_t position) const {
    switch (graph_.op(node).role) {
      case Role::param:
      case Role::input: routine.inputs.push_back(destination(graph_.result(node), true)); break;
      case Role::output: {
        const Term values = graph_.argument(node, 0);
        for (const Term& value : values.as<List>()) routine.outputs.push_back(operand(value));
        break;
      }
      case Role::grad: routine.outputs.push_back(operand(graph_.argument(node, 1))); break;
      case Role::boundary: break;
      default: routine.instructions.push_back(instruction(node, position));
    }
  }

  Instruction instruction(NodeId node, std::size_t position) const {
    const Operator& op = graph_.op(node);
    Instruction made{.kernel = kernel(node),
                     .variadic = op.variadic(),
                     .keeps_spares = op.name.starts_with("comm.") || op.traits.view,
                     .waits = op.traits.waits,
                     .collective = op.traits.collective,
                     .position = position,
                     .text = print(graph_, node)};
    for (const Term& argument : graph_.arguments(node)) {
      if (op.role == Role::call && !argument.is<GraphName>())
        made.operands.push_back(operand(argument));
    }
    for (const ValueId value : graph_.results(node)) {
      made.results.push_back(destination(value, options_.check_results));
    }
    return made;
  }

  Kernel kernel(NodeId node) const {
    const Operator& op = graph_.op(node);
    if (op.role == Role::constant) return constant(node);
    if (op.name == "control.cond") return conditional(node);
    if (op.name == "autograd.set_enabled") return [](Context& /*context*/, Stack& s) { s.clear(); };
    for (const auto find : {comm_kernel, device_kernel, random_kernel, sym_kernel}) {
      if (Kernel found = find(op.name)) return found;
    }
    if (Kernel found = dispatcher_kernel(op)) return found;
    if (graph_.header().stage == Stage::capture)
      throw Error({.message = "a graph of the capture stage cannot be run"});
    throw Error(
        {.message = concat("the runtime has no kernel for ", op.name),
         .hint = "register it with torch.library, in a module that is given with --import"});
  }

  /// Each run gets a copy, which the graph or its caller may then write.
  Kernel constant(NodeId node) const {
    return [value = make_constant(graph_.argument(node, 0), graph_.type(graph_.result(node)))](
               Context& /*context*/, Stack& stack) {
      stack = {value.isTensor() ? copy_with_strides(value.toTensor(), value.toTensor().strides())
                                : value};
    };
  }

  Kernel conditional(NodeId node) const {
    const auto branch = [&](std::size_t argument) {
      const Graph& body = *module_.find_graph(graph_.argument(node, argument).as<GraphName>().name);
      return Lowering(module_, body, options_).lower(false, {});
    };
    return [when_true = branch(1), when_false = branch(2)](Context& context, Stack& stack) {
      const bool chosen =
          stack[0].isTensor() ? stack[0].toTensor().is_nonzero() : stack[0].toScalar().toBool();
      stack = (chosen ? when_true : when_false)->run(context, stack[1].toListRef().vec());
    };
  }

  Destination destination(ValueId value, bool checked) const {
    return {value.index, std::string(graph_.name(value)), checked ? graph_.type(value) : Term()};
  }

  Operand operand(const Term& argument) const {
    if (const auto* value = argument.get<ValueId>())
      return {.source = value->index, .type = graph_.type(*value)};
    if (!holds_values(argument)) return {.constant = to_ivalue(argument)};
    Operand list;
    for (const Term& item : argument.as<List>()) list.items.push_back(operand(item));
    return list;
  }

  const Module& module_;
  const Graph& graph_;
  ProgramOptions options_;
};

/// A message that was left under way would be taken for one of the next step.
void abandon(Context& context) try {
  if (context.resume_draws) context.resume_draws();
  context.endpoint.gathered.clear();
  context.collectives.wait_for_all();
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error is the cause
}

Stack run(const Routine& routine, Stack inputs, Endpoint& endpoint, Streams& streams,
          NodeTimer* timer) {
  // The graph already holds its backward and its casts.
  const c10::AutoGradMode no_autograd(false);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Context context{endpoint, Collectives(streams)};
  try {
    Stack outputs = routine.run(context, std::move(inputs), timer);
    context.collectives.wait_for_all();  // for what forward started on behalf of backward
    return outputs;
  } catch (...) {
    abandon(context);
    throw;
  }
}

}  // namespace

Program::Program(const Module& module, const Graph& graph, ProgramOptions options) {
  const Lowering lowering(module, graph, options);
  const std::vector<ValueId> saved = saved_values(graph);
  forward_ = lowering.lower(false, saved);
  backward_ = lowering.lower(true, saved);
  for (const ValueId value : saved) saved_.emplace_back(graph.name(value));
}

Program::Values Program::forward(Values inputs, Endpoint& endpoint, Streams& streams,
                                 NodeTimer* timer) const {
  return run(*forward_, std::move(inputs), endpoint, streams, timer);
}

Program::Values Program::backward(Values inputs, Endpoint& endpoint, Streams& streams,
                                  NodeTimer* timer) const {
  return run(*backward_, std::move(inputs), endpoint, streams, timer);
}

}  // namespace regraft::runtime
