#include "executor/program.hpp"

#include <algorithm>
#include <utility>

#include "analysis/alias_analysis.hpp"
#include "executor/loop.hpp"
#include "executor/pass.hpp"
#include "executor/regions.hpp"
#include "executor/reuse.hpp"
#include "ir/text.hpp"
#include "kernels/operators.hpp"
#include "ops/literals.hpp"
#include "ops/packed_convolution.hpp"
#include "ops/stage_kernels.hpp"
#include "streams/stream_checker.hpp"
#include "syntax/diagnostic.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::runtime {
namespace {

bool uses_gpu(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [&graph](NodeId node) {
    return std::ranges::any_of(graph.results(node), [&graph](ValueId value) {
      const auto* tensor = graph.type(value).get<TensorType>();
      return tensor != nullptr && tensor->device.starts_with("cuda");
    });
  });
}

class Assembler {
 public:
  Assembler(const Module& module, const Graph& graph, const ProgramOptions& options)
      : module_(module),
        graph_(graph),
        options_(options),
        aliasing_(graph),
        replaced_(options.device && uses_gpu(graph) ? "cuda" : "cpu") {}

  std::shared_ptr<const Routine> assemble(bool backward) const {
    StreamProgram lowered = lower_to_streams(graph_, backward);
    if (const auto hazard = find_hazard(graph_, lowered))
      throw Error({.message = "the graph is not safe on streams: " + *hazard});
    if (options_.tamper) options_.tamper(lowered);
    const std::vector<Region> regions = find_regions(graph_, lowered, options_.compilable);
    Routine routine{.registers = graph_.value_capacity(), .steps = std::move(lowered.steps)};
    routine.instructions.resize(graph_.node_capacity());
    routine.sections = {{backward ? "backward" : "forward"}};
    for (const ValueId value : lowered.inputs) {
      const bool given = graph_.in_backward(graph_.definition(value)) == backward;
      routine.inputs.push_back(destination(value, given));
      note_sizes(routine, value);
    }
    std::size_t position = 0;
    for (const NodeId node : graph_.nodes()) {
      if (graph_.in_backward(node) == backward) add(routine, node, position);
      ++position;
    }
    for (const Region& region : regions) add(routine, region);
    for (const ValueId value : saved_values(graph_)) {
      if (!backward) add_output(routine, value);
    }
    find_ends_of_sections(routine);
    reuse_operands(graph_, routine);
    return std::make_shared<const Routine>(std::move(routine));
  }

 private:
  bool starts_section(NodeId node) const { return graph_.op(node).name == "control.section"; }

  void find_ends_of_sections(Routine& routine) const {
    auto section = routine.sections.begin();
    for (std::size_t done = 0; const StreamStep& step : routine.steps) {
      if (step.kind == StreamStep::Kind::run && starts_section(step.node)) ++section;
      section->end = ++done;
    }
  }

  void note_sizes(Routine& routine, ValueId input) const {
    const auto note = [&](const Term& size, std::optional<std::int64_t> dimension) {
      if (size.is<Size>())
        routine.sizes.try_emplace(to_string(size), routine.inputs.size() - 1, dimension);
    };
    const Term& own = graph_.type(input);
    if (const auto* tensor = own.get<TensorType>()) {
      for (std::int64_t d = 0; const Term& size : tensor->shape) note(size, d++);
    } else if (const auto* word = own.get<Word>();
               word != nullptr && word->parameters.size() == 1) {
      note(word->parameters[0], std::nullopt);
    }
  }

  void add(Routine& routine, NodeId node, std::size_t position) const {
    const Role role = graph_.op(node).role;
    if (starts_section(node))
      routine.sections.push_back({graph_.argument(node, 0).as<std::string>()});
    if (role == Role::output) {
      const Term values = graph_.argument(node, 0);
      for (const Term& value : values.as<List>()) add_output(routine, value);
    } else if (role == Role::grad) {
      add_output(routine, graph_.argument(node, 1));
    } else if (role == Role::call || role == Role::constant) {
      Instruction& made = routine.instructions[node.index] = instruction(node, position);
      made.section = routine.sections.size() - 1;
      if (transfer_role(graph_.op(node))) made.transfer = routine.transfers++;
      if (made.device && std::ranges::count(routine.devices, *made.device) == 0)
        routine.devices.push_back(*made.device);
    }
  }

  void add_output(Routine& routine, const Term& output) const {
    const auto* value = output.get<ValueId>();
    routine.outputs.push_back(
        {operand(output), value != nullptr
                              ? routine.instructions[graph_.definition(*value).index].section
                              : routine.sections.size() - 1});
  }

  void add(Routine& routine, const Region& region) const {
    const Instruction& first = routine.instructions[region.nodes.front().index];
    Instruction call{
        .kernel = {}, .position = first.position, .text = "the region from " + first.text};
    for (const ValueId value : region.inputs) call.operands.push_back(operand(value));
    for (const ValueId value : region.outputs)
      call.results.push_back(destination(value, options_.check_results));
    RegionOutline outline;
    for (const NodeId node : region.nodes) {
      routine.instructions[node.index].region = routine.regions.size();
      outline.places.push_back(routine.instructions[node.index].position);
    }
    for (const ValueId value : region.inputs) outline.inputs.emplace_back(graph_.name(value));
    for (const ValueId value : region.outputs) outline.outputs.emplace_back(graph_.name(value));
    routine.regions.push_back(std::move(call));
    routine.outlines.push_back(std::move(outline));
  }

  Instruction instruction(NodeId node, std::size_t position) const {
    const Operator& op = graph_.op(node);
    Instruction made{
        .kernel = kernel(node),
        .variadic = op.variadic(),
        .keeps_spares = op.name.starts_with("comm.") || op.traits.view,
        .collective = op.traits.collective,
        .outlasts_failure = op.traits.waits || op.traits.async || op.name.starts_with("sym."),
        .device = gpu_of(node),
        .position = position,
        .text = print(graph_, node)};
    for (std::size_t i = 0; op.role == Role::call && i < op.parameters.size(); ++i) {
      const Term argument = graph_.argument(node, i);
      // A call that makes a tensor from nothing, and names no device, makes it on the CPU.
      const bool unplaced = op.parameters[i].kind.base.name == "Device" && argument.is<None>() &&
                            graph_.operands(node).empty();
      if (!argument.is<GraphName>())
        made.operands.push_back(operand(unplaced && moves("cpu") ? Word{"cpu"} : argument));
    }
    for (const ValueId value : graph_.results(node)) {
      made.results.push_back(destination(value, options_.check_results));
    }
    return made;
  }

  std::optional<c10::Device> gpu_of(NodeId node) const {
    std::vector<ValueId> values;
    for (const UseId use : graph_.operands(node)) values.push_back(graph_.value(use));
    for (const ValueId value : graph_.results(node)) values.push_back(value);
    for (const ValueId value : values) {
      const Term own = type(value);
      const auto* tensor = own.get<TensorType>();
      if (tensor != nullptr && tensor->device.starts_with("cuda"))
        return c10::Device(tensor->device);
    }
    return std::nullopt;
  }

  bool moves(std::string_view device) const {
    return options_.device && device.starts_with(replaced_);
  }

  Term type(ValueId value) const {
    const auto* tensor = graph_.type(value).get<TensorType>();
    if (tensor == nullptr || !moves(tensor->device)) return graph_.type(value);
    TensorType moved = *tensor;
    moved.device = options_.device->str();
    return moved;
  }

  Kernel kernel(NodeId node) const {
    const Operator& op = graph_.op(node);
    if (op.role == Role::constant) return constant(node);
    if (op.name == "control.cond") return conditional(node);
    if (op.name == "control.loop")
      return loop_kernel(graph_, node, body(node, 0), *nested(node, 0));
    if (starts_section(node)) return [](Context& /*context*/, Stack& stack) { stack.clear(); };
    if (graph_.result_count(node) == 1) {
      if (Kernel found = parts_kernel(op.name, graph_.type(graph_.result(node)))) return found;
    }
    if (Kernel found = stage_kernel(graph_, node)) return found;
    for (const auto find : {comm_kernel, device_kernel, random_kernel, sym_kernel}) {
      if (Kernel found = find(op.name)) return found;
    }
    if (Kernel found = dispatcher_kernel(called_for(node))) return found;
    if (graph_.header().stage == Stage::capture)
      throw Error({.message = "a graph of the capture stage cannot be run"});
    throw Error(
        {.message = concat("the runtime has no kernel for ", op.name),
         .hint = "register it with torch.library, in a module that is given with --import"});
  }

  /// Some of PyTorch's kernels lay their result out otherwise than it was traced. So a view that is
  /// only read copies where it must.
  Operator called_for(NodeId node) const {
    Operator op = graph_.op(node);
    const bool is_view = op.name == "aten.view" || op.name == "aten._unsafe_view";
    if (is_view && !options_.check_results && aliasing_.writes(graph_.result(node)).empty())
      op.name = "aten.reshape";
    return op;
  }

  /// Each run gets a copy, which the graph or its caller may then write.
  Kernel constant(NodeId node) const {
    return [value = make_constant(graph_.argument(node, 0), type(graph_.result(node)))](
               Context& /*context*/, Stack& stack) {
      stack = {value.isTensor() ? copy_with_strides(value.toTensor(), value.toTensor().strides())
                                : value};
    };
  }

  const Graph& body(NodeId node, std::size_t argument) const {
    return *module_.find_graph(graph_.argument(node, argument).as<GraphName>().name);
  }

  std::shared_ptr<const Routine> nested(NodeId node, std::size_t argument) const {
    const ProgramOptions own{options_.check_results, options_.device, options_.tamper};
    return Assembler(module_, body(node, argument), own).assemble(false);
  }

  Kernel conditional(NodeId node) const {
    return [when_true = nested(node, 1), when_false = nested(node, 2)](Context& context,
                                                                       Stack& stack) {
      const bool chosen =
          stack[0].isTensor() ? stack[0].toTensor().is_nonzero() : stack[0].toScalar().toBool();
      const Routine& body = chosen ? *when_true : *when_false;
      stack = Execution(body, context, *inline_streams(), stack[1].toListRef().vec(), {}).run();
    };
  }

  Destination destination(ValueId value, bool checked) const {
    return {value.index, std::string(graph_.name(value)), checked ? graph_.type(value) : Term()};
  }

  Operand operand(const Term& argument) const {
    if (const auto* value = argument.get<ValueId>())
      return {.source = value->index, .type = type(*value)};
    if (!holds_values(argument)) {
      const c10::IValue constant = to_ivalue(argument);
      return {.constant = constant.isDevice() && moves(constant.toDevice().str()) ? *options_.device
                                                                                  : constant};
    }
    Operand list;
    for (const Term& item : argument.as<List>()) list.items.push_back(operand(item));
    return list;
  }

  const Module& module_;
  const Graph& graph_;
  const ProgramOptions& options_;
  mutable AliasAnalysis aliasing_;
  /// The kind of device that the options' own stands for.
  std::string_view replaced_;
};

}  // namespace

Program::Program(const Module& module, const Graph& graph, const ProgramOptions& options) {
  kernels::register_operators();
  register_packed_convolution();
  const Assembler assembler(module, graph, options);
  forward_ = assembler.assemble(false);
  backward_ = assembler.assemble(true);
  for (const ValueId value : saved_values(graph)) saved_.emplace_back(graph.name(value));
  for (const Section& section : forward_->sections) sections_.push_back(section.name);
  if (!graph.boundary()) return;
  for (const Section& section : backward_->sections) sections_.push_back(section.name);
}

Program::Values Program::forward(Values inputs, CommContext& comm,
                                 const RunOptions& options) const {
  return Pass(*forward_, std::move(inputs), comm, options).run();
}

Program::Values Program::backward(Values inputs, CommContext& comm,
                                  const RunOptions& options) const {
  return Pass(*backward_, std::move(inputs), comm, options).run();
}

void Program::stand_in(bool backward, CommContext& comm) const {
  Pass(routine(backward), std::nullopt, comm).run();
  comm.gathered.clear();
}

}  // namespace regraft::impl::runtime
