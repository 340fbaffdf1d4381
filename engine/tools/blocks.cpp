// What enters the first block that goes takes the place of what leaves the last, and in backward
// the other way round. Then all that depends on those blocks' parameters is unused.
#include "tools/blocks.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <regex>
#include <set>

namespace regraft::impl {
namespace {

bool is_parameter(const Graph& graph, NodeId node) { return graph.op(node).role == Role::param; }

/// A path up to its first number, or nothing.
std::string block_of(const Term& path) {
  static const std::regex block(R"(^(?:[^.]*\.)*?\d+(?=\.|$))");
  std::smatch found;
  const auto* text = path.get<std::string>();
  return text != nullptr && std::regex_search(*text, found, block) ? found.str() : "";
}

std::string block_of(const Graph& graph, NodeId node) {
  return block_of(is_parameter(graph, node) ? graph.argument(node, 0)
                                            : graph.tags(node).get("module"));
}

/// By node, whether it is one of the roots or depends on one.
std::vector<bool> dependents(const Graph& graph, const auto& is_root) {
  std::vector<bool> found(graph.node_capacity());
  for (const NodeId node : graph.nodes()) {
    found[node.index] = is_root(node) || std::ranges::any_of(graph.operands(node), [&](UseId use) {
                          return found[graph.definition(graph.value(use)).index];
                        });
  }
  return found;
}

/// The first value that the block takes from outside, among those that depend on the roots.
ValueId entering(const Graph& graph, const std::string& block, bool backward) {
  const std::vector<bool> flows = dependents(graph, [&](NodeId node) {
    return backward ? graph.op(node).role == Role::input && graph.in_backward(node)
                    : is_parameter(graph, node) && block_of(graph, node) != block;
  });
  for (const NodeId node : graph.nodes()) {
    if (graph.in_backward(node) != backward || !flows[node.index] || block_of(graph, node) != block)
      continue;
    for (const UseId use : graph.operands(node)) {
      if (flows[graph.definition(graph.value(use)).index]) return graph.value(use);
    }
  }
  return {};
}

bool bypass(Graph& graph, ValueId from, ValueId to) {
  if (!from || !to || graph.type(from) != graph.type(to) ||
      !graph.precedes(graph.definition(from), graph.definition(to))) {
    return false;
  }
  while (const UseId use = graph.first_use(to)) graph.set_operand(use, from);
  return true;
}

/// Fails if an output or another parameter's gradient needs them.
bool drop(Graph& graph, const std::set<std::string>& blocks) {
  const auto goes = [&](NodeId node) {
    return is_parameter(graph, node) && blocks.contains(block_of(graph, node));
  };
  const std::vector<bool> gone = dependents(graph, goes);
  const auto unused = [&graph](ValueId result) { return graph.unused(result); };
  for (NodeId node = graph.last(), previous; node; node = previous) {
    previous = graph.previous(node);
    const Operator& op = graph.op(node);
    const bool is_end = op.role == Role::grad || op.role == Role::output;
    const bool follows_target =
        op.role == Role::grad && goes(graph.definition(graph.argument(node, 0).as<ValueId>()));
    if (is_end && gone[node.index] && !follows_target) return false;
    const bool is_dead =
        op.role == Role::call && op.removable() && std::ranges::all_of(graph.results(node), unused);
    if (follows_target || gone[node.index] || is_dead) graph.erase(node);
  }
  return true;
}

/// The cut by cost would weigh a short model's head too much.
void cut_evenly(Graph& graph, std::size_t stages) {
  const std::vector<std::string> blocks = find_blocks(graph);
  std::size_t stage = 0;
  for (const NodeId node : graph.nodes()) {
    const auto* type =
        is_parameter(graph, node) ? graph.type(graph.result(node)).get<TensorType>() : nullptr;
    if (type == nullptr || type->shape.empty()) continue;
    if (const auto found = std::ranges::find(blocks, block_of(graph, node)); found != blocks.end())
      stage = static_cast<std::size_t>(found - blocks.begin()) * stages / blocks.size();
    graph.set_tags(node, graph.tags(node).with("stage", static_cast<std::int64_t>(stage)));
  }
}

}  // namespace

std::vector<std::string> find_blocks(const Graph& step) {
  std::map<std::string, std::vector<std::string>> lists;
  std::vector<std::string> longest;
  for (const NodeId node : step.nodes()) {
    const std::string block = is_parameter(step, node) ? block_of(step, node) : "";
    if (block.empty()) continue;
    std::vector<std::string>& list =
        lists[block.substr(0, block.find_last_not_of("0123456789") + 1)];
    if (std::ranges::count(list, block) == 0) list.push_back(block);
    if (list.size() > longest.size()) longest = list;
  }
  return longest;
}

std::optional<Module> shortened(const Module& module, std::size_t depth, std::size_t stages) {
  Module made = module.copy();
  Graph& graph = made.graphs.back();
  const std::vector<std::string> blocks = find_blocks(graph);
  if (depth < 2 || depth >= blocks.size()) return std::nullopt;
  const auto first = blocks.begin() + static_cast<std::ptrdiff_t>(depth - (depth / 2));
  const auto end = blocks.end() - static_cast<std::ptrdiff_t>(depth / 2);
  const std::array forward{entering(graph, *first, false), entering(graph, *end, false)};
  const std::array backward{entering(graph, end[-1], true), entering(graph, first[-1], true)};
  if (!bypass(graph, forward[0], forward[1]) || !bypass(graph, backward[0], backward[1]) ||
      !drop(graph, {first, end})) {
    return std::nullopt;
  }
  if (stages > 1) cut_evenly(graph, stages);
  return made;
}

}  // namespace regraft::impl
