// Functions that look around the graph. Every list that they give is in execution order.
#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "analysis/alias_analysis.hpp"
#include "analysis/equal_views.hpp"
#include "analysis/order.hpp"
#include "analysis/value_numbering.hpp"
#include "eval/builtins.hpp"

namespace regraft::impl {
namespace {

using namespace sort;

/// The uses of a value, of a node's results, or of a list of these. A literal has none.
void collect_uses(const Graph& graph, const Term& of, std::vector<UseId>& all) {
  if (const auto* value = of.get<ValueId>()) {
    std::ranges::copy(graph.uses(*value), std::back_inserter(all));
  } else if (const auto* node = of.get<NodeId>()) {
    for (const ValueId result : graph.results(*node)) collect_uses(graph, result, all);
  } else if (const auto* items = of.get<List>()) {
    for (const Term& item : *items) collect_uses(graph, item, all);
  } else if (of.is<UseId>()) {
    throw Misuse("a value or a list of values", of, graph);
  }
}

std::vector<UseId> ordered_uses(const Call& call) {
  const Graph& graph = call.graph();
  std::vector<UseId> all;
  collect_uses(graph, call[0], all);
  call.spend(all.size() * std::bit_width(all.size()));
  std::ranges::sort(all, [&graph](UseId a, UseId b) {
    return graph.user(a) == graph.user(b) ? a < b : graph.precedes(graph.user(a), graph.user(b));
  });
  return all;
}

template <class Range>
Term list_of(Range&& items) {
  return List(items.begin(), items.end());
}

Term users(const Call& call) {
  List all;
  for (const UseId use : ordered_uses(call)) {
    Term user = handle(call.graph(), call.graph().user(use));
    if (all.empty() || all.back() != user) all.push_back(std::move(user));
  }
  return all;
}

Term single_use(const Call& call) {
  if (const auto* value = call[0].get<ValueId>()) return call.graph().single_use(*value);
  return ordered_uses(call).size() == 1;
}

Term gradient(const Call& call) {
  const NodeId node = call.graph().gradient(call.value(0));
  return node ? Term(call.graph().slot(node, 1)) : Term();
}

Term operand_values(const Call& call) {
  List all;
  for (const UseId use : call.graph().operands(call.node(0)))
    all.emplace_back(call.graph().value(use));
  return all;
}

Term used_value(const Call& call) {
  if (!call[0].is<UseId>()) throw Misuse("a use", call[0], call.graph());
  return call.graph().value(call[0].as<UseId>());
}

Term user(const Call& call) {
  if (!call[0].is<UseId>()) throw Misuse("a use", call[0], call.graph());
  return handle(call.graph(), call.node(0));
}

Term nodes_between(const Call& call) {
  List all;
  if (call.graph().precedes(call.node(1), call.node(0))) return all;
  for (const NodeId node : between(call.graph(), call.node(0), call.node(1))) {
    all.push_back(handle(call.graph(), node));
  }
  return all;
}

Term depends_on(const Call& call) {
  const Dependence found = dependence(call.graph(), call.node(0), call.node(1));
  call.spend(found.steps);
  return found.holds;
}

Term neighbour(const Call& call, NodeId node) {
  return node ? handle(call.graph(), node) : Unknown();
}

Term name(const Call& call) {
  const Graph& graph = call.graph();
  const NodeId node = call.node(0);
  return graph.op(node).role == Role::param ? graph.argument(node, 0) : describe(graph, node);
}

const Operator& op(const Call& call) { return call.graph().op(call.node(0)); }

/// Asks about a value's storage. A number in a tensor's slot has none, which gives `otherwise`.
Term of_storage(const Call& call, Term otherwise, auto question) {
  if (call[0].is<std::int64_t>() || call[0].is<double>() || call[0].is<bool>()) return otherwise;
  Term answer = question(*call.context().aliasing, call.value(0));
  call.spend(call.context().aliasing->take_steps());
  return answer;
}

Term twin(const Call& call, NodeId found) {
  if (!found) return None();
  if (Observations* observations = call.context().observations)
    observations->nodes.push_back(found);
  return handle(call.graph(), found);
}

Term twin_by_content(const Call& call) {
  return twin(call, call.context().value_numbering->find(call.node(0)));
}

Term twin_by_key(const Call& call) {
  return twin(call, call.context().value_numbering->find(call.node(0), call[1]));
}

Term views_that_equal(const Call& call) {
  if (!call[0].is<ValueId>()) return call[0];
  std::size_t steps = 0;
  Term all = list_of(equal_views(call.graph(), *call.context().aliasing, call.value(0), steps));
  call.spend(steps);
  return all;
}

/// A number in a tensor's slot is its own one element.
Term elements(const Call& call) {
  if (is_number(call[0])) return List{call[0]};
  if (!call[0].is<ValueId>() || !call.context().elements) return Unknown();
  call.reads_sizes(call[0]);
  return call.context().elements(call.value(0));
}

Term inferred_type(const Call& call) {
  call.reads_sizes(call[0]);
  return call.context().inferred_type ? call.context().inferred_type(call.value(0)) : Unknown();
}

Term outer_tag(const Call& call) {
  return call.context().outer_tags ? call.context().outer_tags(call.value(0)).get(call.text(1))
                                   : Term();
}

/// The operators that a nested graph calls, at any depth.
Term nested_operators(const Call& call) {
  const auto* named = call[0].get<GraphName>();
  const Module* module = call.context().module;
  if (named == nullptr || module == nullptr || module->find_graph(named->name) == nullptr)
    throw Misuse("a graph", call[0], call.graph());
  std::vector<std::string> graphs{named->name};
  List names;
  for (std::size_t i = 0; i < graphs.size(); ++i) {
    const Graph& body = *module->find_graph(graphs[i]);
    for (const NodeId node : body.nodes()) {
      if (body.op(node).role == Role::call) names.emplace_back(body.op(node).name);
      for (const Term& argument : body.arguments(node)) {
        const auto* inner = argument.get<GraphName>();
        if (inner != nullptr && std::ranges::count(graphs, inner->name) == 0)
          graphs.push_back(inner->name);
      }
    }
  }
  return names;
}

/// The listed nodes and the calls that `neighbours` leads to from them, as far as they lie
/// `within`.
Term closure(const Call& call, const auto& within, const auto& neighbours) {
  const Graph& graph = call.graph();
  const auto in_order = [&graph](NodeId a, NodeId b) { return graph.precedes(a, b); };
  std::set<NodeId, decltype(in_order)> found(in_order);
  std::vector<NodeId> pending;
  const auto reach = [&](NodeId node) {
    call.spend(std::bit_width(found.size()));
    if (graph.op(node).role == Role::call && within(node) && found.insert(node).second)
      pending.push_back(node);
  };
  for (const Term& item : call.list(0)) {
    const NodeId node = node_of(graph, item);
    if (!node) throw Misuse("a list of nodes", call[0], graph);
    if (!graph.erased(node)) reach(node);
  }
  while (!pending.empty()) {
    const NodeId node = pending.back();
    pending.pop_back();
    neighbours(node, reach);
  }
  return list_of(found |
                 std::views::transform([&graph](NodeId node) { return handle(graph, node); }));
}

auto since(const Call& call) {
  return [&graph = call.graph(), first = call.node(1)](NodeId node) {
    return !graph.precedes(node, first);
  };
}

Term sources(const Call& call) {
  const Graph& graph = call.graph();
  return closure(call, since(call), [&graph](NodeId node, const auto& reach) {
    for (const UseId use : graph.operands(node)) reach(graph.definition(graph.value(use)));
  });
}

/// It stops at the values that backward reads anyway.
Term recipe_within(const Call& call, const auto& within) {
  const Graph& graph = call.graph();
  const auto late = [&graph](UseId use) { return graph.in_backward(graph.user(use)); };
  return closure(call, within, [&](NodeId node, const auto& reach) {
    for (const UseId use : graph.operands(node)) {
      const ValueId operand = graph.value(use);
      if (std::ranges::none_of(graph.uses(operand), late)) reach(graph.definition(operand));
    }
  });
}

Term turn(const Call& call) {
  const Observations* observations = call.context().observations;
  return observations != nullptr ? observations->turn : 0.0;
}

Term dependents(const Call& call) {
  const Graph& graph = call.graph();
  const auto within = [&graph, until = call.node(1)](NodeId node) {
    return !graph.precedes(until, node);
  };
  return closure(call, within, [&graph](NodeId node, const auto& reach) {
    for (const ValueId result : graph.results(node)) {
      for (const UseId use : graph.uses(result)) reach(graph.user(use));
    }
  });
}

Term with_argument(const Call& call) {
  const std::vector<Parameter>& parameters = op(call).parameters;
  const auto named = std::ranges::find(parameters, call.text(1), &Parameter::name);
  if (named == parameters.end()) return Unknown();
  List arguments = call.graph().arguments(call.node(0));
  arguments[named - parameters.begin()] = call[2];
  return arguments;
}

/// Takes the subject, the field's name, and its position in a list if `fields` has given it one.
Term field(const Call& call) {
  if (call[0].is<List>() && !call[2].is<None>()) {
    const auto position = static_cast<std::size_t>(call[2].as<std::int64_t>());
    return position < call.list(0).size() ? call.list(0)[position] : Unknown();
  }
  const std::vector<Parameter>& parameters = op(call).parameters;
  const auto named = std::ranges::find(parameters, call.text(1), &Parameter::name);
  if (named == parameters.end()) return Unknown();
  return call.graph().argument(call.node(0), static_cast<std::size_t>(named - parameters.begin()));
}

Term has_trait(const Call& call) {
  const auto flag = std::ranges::find(trait_flags(), call.text(1), &TraitFlag::name);
  if (flag == trait_flags().end()) throw Misuse("the name of a trait", call[1], call.graph());
  return op(call).traits.*flag->member;
}

constexpr std::array kBuiltins = std::to_array<Builtin>({
    {"twin", {kNode}, kNode | kNone, twin_by_content},
    {"twin", {kNode, kAny}, kNode | kNone, twin_by_key},
    {"equal_views", {kNode | kList}, kList, views_that_equal},
    {"elements", {kTyped | kNone}, kList, elements},
    {"inferred_type", {kNode}, kWord | kNone, inferred_type},
    {"outer_tag", {kNode, kText}, kAny, outer_tag},
    {"output", {}, kNode, [](const Call& c) { return neighbour(c, output_of(c.graph())); }},
    {"operators", {kWord}, kList, nested_operators},
    {"uses", {kNode | kList}, kList, [](const Call& c) { return list_of(ordered_uses(c)); }},
    {"users", {kNode | kList}, kList, users},
    {"single_use", {kNode | kList}, kTruth, single_use},
    {"value", {kNode}, kNode, used_value},
    {"user", {kNode}, kNode, user},
    {".", {kNode | kList, kText, kNumber | kNone}, kAny, field, false, true},
    {"grad", {kNode}, kNode | kNone, gradient},
    {"aliases",
     {kNode},
     kList,
     [](const Call& c) {
       return of_storage(c, List(),
                         [](AliasAnalysis& s, ValueId v) { return list_of(s.aliases(v)); });
     }},
    {"base",
     {kNode},
     kNode,
     [](const Call& c) { return of_storage(c, c[0], std::mem_fn(&AliasAnalysis::base)); }},
    {"escapes",
     {kNode},
     kTruth,
     [](const Call& c) {
       return of_storage(c, false,
                         [](AliasAnalysis& s, ValueId v) { return !s.escapes(v).empty(); });
     }},
    {"written",
     {kNode},
     kTruth,
     [](const Call& c) {
       return of_storage(c, false,
                         [](AliasAnalysis& s, ValueId v) { return !s.writes(v).empty(); });
     }},
    {"in_backward",
     {kNode},
     kTruth,
     [](const Call& c) { return Term(c.graph().in_backward(c.node(0))); }},
    {"precedes",
     {kNode, kNode},
     kTruth,
     [](const Call& c) { return Term(c.graph().precedes(c.node(0), c.node(1))); }},
    {"next", {kNode}, kNode, [](const Call& c) { return neighbour(c, c.graph().next(c.node(0))); }},
    {"previous",
     {kNode},
     kNode,
     [](const Call& c) { return neighbour(c, c.graph().previous(c.node(0))); }},
    {"boundary", {}, kNode, [](const Call& c) { return neighbour(c, c.graph().boundary()); }},
    {"sources", {kList, kNode}, kList, sources},
    {"recipe", {kList, kNode}, kList, [](const Call& c) { return recipe_within(c, since(c)); }},
    {"recipe",
     {kList},
     kList,
     [](const Call& c) { return recipe_within(c, [](NodeId) { return true; }); }},
    {"turn", {}, kNumber, turn},
    {"axes",
     {kNode},
     kList,
     [](const Call& c) { return c.context().axes ? c.context().axes(c.node(0)) : Unknown(); }},
    {"dependents", {kList, kNode}, kList, dependents},
    {"has_trait", {kNode, kText}, kTruth, has_trait},
    {"between", {kNode, kNode}, kList, nodes_between},
    {"depends_on", {kNode, kNode}, kTruth, depends_on},
    {"name", {kNode}, kText, name},
    {"op", {kNode}, kText, [](const Call& c) { return Term(op(c).name); }},
    {"arguments",
     {kNode},
     kList,
     [](const Call& c) { return Term(c.graph().arguments(c.node(0))); }},
    {"with_argument", {kNode, kText, kAny}, kList, with_argument},
    {"operands", {kNode}, kList, operand_values},
    {"results",
     {kNode},
     kList,
     [](const Call& c) { return Term(result_list(c.graph(), c.node(0))); }},
    {"reads", {kNode, kText}, kTruth, [](const Call& c) { return Term(op(c).reads(c.text(1))); }},
    {"affects",
     {kNode, kText},
     kTruth,
     [](const Call& c) { return Term(op(c).affects(c.text(1))); }},
    {"tag_of",
     {kNode, kText},
     kAny,
     [](const Call& c) { return c.graph().tags(c.node(0)).get(c.text(1)); }},
});

}  // namespace

std::span<const Builtin> graph_builtins() { return kBuiltins; }

}  // namespace regraft::impl
