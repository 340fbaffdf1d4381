#include "rewrite/captures.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <string>
#include <vector>

#include "ir/partial_types.hpp"

namespace regraft::impl {
namespace {

void each_graph_in(const Term& argument, const auto& visit) {
  if (const auto* body = argument.get<GraphName>()) visit(body->name);
  if (const auto* items = argument.get<List>()) {
    for (const Term& item : *items) each_graph_in(item, visit);
  }
}

void each_named_graph(const Graph& graph, bool captured_only, const auto& visit) {
  for (const NodeId node : graph.nodes()) {
    if (captured_only && !graph.op(node).traits.captures) continue;
    each_graph_in(graph.arguments(node), [&](const std::string& name) { visit(name, node); });
  }
}

struct Site {
  Workspace* outer;
  NodeId node;
};

void hand_down(Site site, Workspace& inner) {
  const Graph& outer = site.outer->graph;
  if (!outer.op(site.node).traits.captures) return;
  std::vector<ValueId> inputs;
  for (const NodeId node : inner.graph.nodes()) {
    if (inner.graph.op(node).role == Role::input) inputs.push_back(inner.graph.result(node));
  }
  const Term given = outer.arguments(site.node).back();
  if (!given.is<List>() || given.as<List>().size() > inputs.size()) return;
  const EvalContext context = site.outer->context();
  for (auto input = inputs.end() - std::ssize(given.as<List>());
       const Term& item : given.as<List>()) {
    const ValueId own = *input++;
    const auto* value = item.get<ValueId>();
    if (value == nullptr || !compatible(outer.type(*value), inner.graph.type(own))) continue;
    inner.captured[own] = {sharpened(outer.type(*value), inner.graph.type(own)),
                           context.elements(*value), outer.tags(outer.definition(*value))};
  }
}

}  // namespace

void visit_outer_first(Workspaces& workspaces, const std::function<void(std::size_t)>& visit) {
  const std::size_t count = workspaces.all.size();
  std::set<std::string> captured;
  for (std::size_t i = 0; i < count && count > 1; ++i) {
    each_named_graph(workspaces.all[i].graph, true,
                     [&captured](const std::string& name, NodeId) { captured.insert(name); });
  }
  std::map<std::string, std::vector<Site>> sites;
  const auto name_of = [&](std::size_t i) { return workspaces.all[i].graph.header().name; };
  const auto note_sites = [&](Workspace& outer) {
    each_named_graph(outer.graph, false, [&](const std::string& name, NodeId node) {
      sites[name].push_back({&outer, node});
    });
  };
  for (std::size_t i = 0; i < count; ++i) {
    if (captured.contains(name_of(i))) continue;
    visit(i);
    if (!captured.empty()) note_sites(workspaces.all[i]);
  }
  // A file has a nested graph before those that name it.
  for (std::size_t i = count; i-- > 0;) {
    if (!captured.contains(name_of(i))) continue;
    Workspace& inner = workspaces.all[i];
    const std::vector<Site> named_at = sites[name_of(i)];
    inner.captured.clear();
    if (named_at.empty()) continue;  // it has been inlined, or its node has gone
    if (named_at.size() == 1) hand_down(named_at[0], inner);
    visit(i);
    note_sites(inner);
  }
}

}  // namespace regraft::impl
