#include "proof/facts.hpp"

#include <algorithm>

#include "edit/refusal.hpp"

namespace regraft::impl::proof {
namespace {

/// The rules' limit on work is spent or not by now, and the evaluator has one of its own.
EvalContext unlimited(Workspace& workspace) {
  EvalContext context = workspace.context();
  context.work_limit = nullptr;
  return context;
}

}  // namespace

const TypeRule* Facts::rule_for(const Operator& op) const {
  const std::vector<TypeRule>& all = rules_.formulas.by_operator;
  return op.id < all.size() && all[op.id].meaning ? &all[op.id] : nullptr;
}

Where Facts::meaning_text(const Operator& op) const {
  const TypeRule* rule = rule_for(op);
  return rule != nullptr ? rule->meaning->where : Where();
}

Term Facts::meaning(const Graph& graph, NodeId node, std::vector<NodeId>& made) {
  const TypeRule* rule = rule_for(graph.op(node));
  if (rule == nullptr) return Unknown();
  if (rule->meaning->form == Code::Form::constant) return rule->meaning->value;
  Workspace& workspace = workspaces_.of(graph);
  const auto build = [&](const Code& code, std::span<Term> operands) -> Term {
    if (code.form != Code::Form::build)
      throw Fault(code.where, "a meaning must name the operators that it calls");
    const std::size_t count = code.op->parameters.size();
    List arguments;
    for (std::size_t i = 0; i < count; ++i) {
      if (operands[i].is<Unknown>()) return Unknown();
      arguments.push_back(normalized(code.op->parameters[i].kind, operands[i]));
    }
    std::optional<List> types;
    try {
      types = workspace.typing.infer(*code.op, arguments,
                                     operands.size() > count ? &operands.back() : nullptr);
    } catch (const Refusal&) {
      return Unknown();
    }
    if (!types)
      throw Fault(code.where, concat("nothing tells the type that ", code.op->name, " gives"));
    made.push_back(workspace.graph.insert(*code.op, arguments, *types, node));
    return code.op->variadic() ? Term(made.back()) : handle(graph, made.back());
  };
  const List arguments = graph.arguments(node);
  List frame = arguments;
  frame.insert(frame.end(), {result_list(graph, node), arguments});
  frame.resize(rule->frame_size);
  return Evaluator(unlimited(workspace), build).evaluate(*rule->meaning, frame);
}

std::optional<List> Facts::inferred_types(const Graph& graph, NodeId node) try {
  const List arguments = graph.arguments(node);
  TypedCalls& typed = typed_.try_emplace(&graph, graph).first->second;
  if (typed.select(graph.op(node), arguments)) {
    const auto type_of = [&graph](ValueId result) -> const Term& { return graph.type(result); };
    if (typed.types() == nullptr) {
      typed.remember(node);
    } else if (std::ranges::equal(*typed.types(), graph.results(node), {}, {}, type_of)) {
      return std::nullopt;
    }
  }
  return workspaces_.of(graph).typing.infer(graph.op(node), arguments, nullptr);
} catch (const Refusal&) {
  return std::nullopt;
}

Term Facts::ask(const Graph& graph, std::string_view function, List arguments) {
  const auto found = rules_.dialect_functions.find(function);
  if (found == rules_.dialect_functions.end() || found->second->arity != arguments.size() ||
      found->second->builds)
    throw Error(
        {.message = concat("a proof needs the function ", function, " of the standard dialects")});
  arguments.resize(found->second->frame_size);
  return Evaluator(unlimited(workspaces_.of(graph))).evaluate(found->second->body, arguments);
}

Mesh Facts::mesh(const Graph& graph) {
  Mesh mesh;
  const Term axes = ask(graph, "mesh_axes");
  for (const Term& axis : axes.as<List>()) {
    const List& fields = axis.as<List>();
    if (fields.at(1) == Term(1)) continue;
    if (fields.at(2) == Term(true)) mesh.batches |= only(static_cast<Axis>(mesh.names.size()));
    mesh.names.push_back(fields[0].as<std::string>());
    mesh.sizes.push_back(fields[1].as<std::int64_t>());
  }
  return mesh;
}

std::optional<AxisSet> Facts::axes_of(const Graph& graph, const Term& group, const Mesh& mesh) {
  if (const auto* name = group.get<std::string>()) {
    if (!groups_.contains(*name))
      groups_[*name] = axes_of(graph, ask(graph, "group_axes", {group}), mesh);
    return groups_[*name];
  }
  if (!group.is<List>()) return std::nullopt;
  AxisSet axes = 0;
  for (std::size_t i = 0; i < mesh.names.size(); ++i) {
    if (std::ranges::count(group.as<List>(), Term(mesh.names[i])) > 0)
      axes |= only(static_cast<Axis>(i));
  }
  return axes;
}

Term Facts::number_kind(const Graph& graph, const Term& type) {
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr) return type;
  const auto [entry, added] = kinds_.try_emplace(tensor->dtype);
  if (added) entry->second = ask(graph, "number_kind", {Word{tensor->dtype}});
  return entry->second;
}

}  // namespace regraft::impl::proof
