#include "executor/regions.hpp"

#include <algorithm>
#include <utility>

namespace regraft::impl::runtime {
namespace {

void find_interface(const Graph& graph, Region& region) {
  const auto is_outside = [&](NodeId node) {
    return !std::ranges::binary_search(region.nodes, node,
                                       [&](NodeId a, NodeId b) { return graph.precedes(a, b); });
  };
  const auto leaves = [&](UseId use) { return is_outside(graph.user(use)); };
  for (const NodeId node : region.nodes) {
    for (const UseId use : graph.operands(node)) {
      if (is_outside(graph.definition(graph.value(use)))) region.inputs.push_back(graph.value(use));
    }
    for (const ValueId result : graph.results(node)) {
      if (std::ranges::any_of(graph.uses(result), leaves)) region.outputs.push_back(result);
    }
  }
  std::ranges::sort(region.inputs, [&graph](ValueId a, ValueId b) {
    const NodeId first = graph.definition(a);
    const NodeId second = graph.definition(b);
    return first == second ? a.index < b.index : graph.precedes(first, second);
  });
  region.inputs.erase(std::ranges::unique(region.inputs).begin(), region.inputs.end());
}

}  // namespace

std::vector<Region> find_regions(const Graph& graph, const StreamProgram& program,
                                 const std::vector<bool>& compilable) {
  if (compilable.empty()) return {};
  std::vector<bool> marked(graph.node_capacity());
  for (std::size_t place = 0; const NodeId node : graph.nodes())
    marked[node.index] = compilable.at(place++);
  std::vector<Region> regions;
  bool open = false;
  for (const StreamStep& step : program.steps) {
    if (step.kind == StreamStep::Kind::drop || step.kind == StreamStep::Kind::free) continue;
    const bool joins = step.kind == StreamStep::Kind::run && marked[step.node.index];
    if (!std::exchange(open, joins) && joins) regions.emplace_back();
    if (joins) regions.back().nodes.push_back(step.node);
  }
  for (Region& region : regions) find_interface(graph, region);
  return regions;
}

}  // namespace regraft::impl::runtime
