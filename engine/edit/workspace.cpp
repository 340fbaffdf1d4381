#include "edit/workspace.hpp"

#include <algorithm>
#include <set>
#include <string>

namespace regraft::impl {
namespace {

std::set<std::string> nested_graphs(const Module& module) {
  std::set<std::string> names;
  if (module.graphs.size() == 1) return names;
  for (const Graph& graph : module.graphs) {
    for (const NodeId node : graph.nodes()) {
      for (const Term& argument : graph.arguments(node)) {
        if (const auto* body = argument.get<GraphName>()) names.insert(body->name);
      }
    }
  }
  return names;
}

}  // namespace

Workspaces::Workspaces(Module& module, const Formulas& formulas, const Oracle& oracle,
                       const Conditions& conditions)
    : memory_model(formulas, module, conditions),
      module_(module),
      formulas_(formulas),
      oracle_(oracle) {
  const std::set<std::string> nested = nested_graphs(module);
  for (Graph& graph : module.graphs) {
    Workspace& workspace = all.emplace_back(graph, module, formulas, oracle, memory_model);
    if (!nested.contains(graph.header().name)) memory_model.add(workspace.usage);
  }
}

void Workspaces::add_new_graphs() {
  if (all.size() == module_.graphs.size()) return;
  std::set<const Graph*> known;
  for (const Workspace& workspace : all) known.insert(&workspace.graph);
  for (Graph& graph : module_.graphs) {
    if (!known.contains(&graph)) all.emplace_back(graph, module_, formulas_, oracle_, memory_model);
  }
}

Workspace& Workspaces::of(const Graph& graph) {
  return *std::ranges::find(all, &graph,
                            [](const Workspace& workspace) { return &workspace.graph; });
}

}  // namespace regraft::impl
