#include "rewrite/layout.hpp"

namespace regraft::impl {
namespace {

bool is_parameter(const Graph& graph, NodeId node) { return graph.op(node).role == Role::param; }

std::string name_of(const Graph& graph, NodeId parameter) {
  return graph.argument(parameter, 0).as<std::string>();
}

}  // namespace

Layout::Layout(Module& module) : module_(module) {
  for (Graph& graph : module.graphs) {
    for (const NodeId node : graph.nodes()) {
      if (is_parameter(graph, node)) by_name_[name_of(graph, node)].push_back({&graph, node});
    }
  }
}

Graph Layout::extract() const {
  Graph layout({.name = "layout", .stage = Stage::layout});
  for (const Graph& graph : module_.graphs) {
    for (const NodeId node : graph.nodes()) {
      if (!is_parameter(graph, node) || layout.find_value(name_of(graph, node))) continue;
      const NodeId copy = layout.insert(graph.op(node), graph.arguments(node),
                                        List{graph.type(graph.result(node))});
      layout.set_tags(copy, graph.tags(node));
      layout.set_name(layout.result(copy), name_of(graph, node));
    }
  }
  return layout;
}

std::span<const Layout::Parameter> Layout::originals(const Graph& layout, NodeId node) const {
  if (!is_parameter(layout, node)) return {};
  const auto found = by_name_.find(name_of(layout, node));
  return found == by_name_.end() ? std::span<const Parameter>() : found->second;
}

void Layout::publish(const Graph& layout, NodeId node) const {
  for (const auto& [graph, original] : originals(layout, node))
    graph->set_tags(original, layout.tags(node));
}

}  // namespace regraft::impl
