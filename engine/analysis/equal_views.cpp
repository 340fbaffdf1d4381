#include "analysis/equal_views.hpp"

#include <algorithm>
#include <ranges>

namespace regraft::impl {
namespace {

constexpr std::size_t kLongestChain = 16;

/// The operand that the value is a plain view of, if it is one.
UseId viewed(const Graph& graph, ValueId value) {
  const Operator& op = graph.op(graph.definition(value));
  return op.traits.view && op.removable() ? aliased_use(graph, value) : UseId();
}

/// Whether `b` is made as the view `a` is, but perhaps from another value.
bool made_alike(const Graph& graph, ValueId a, ValueId b) {
  const NodeId left = graph.definition(a);
  const NodeId right = graph.definition(b);
  const Operator& op = graph.op(left);
  if (&op != &graph.op(right) || graph.result_index(a) != graph.result_index(b) ||
      graph.in_backward(left) != graph.in_backward(right)) {
    return false;
  }
  const UseId source = viewed(graph, a);
  return source && std::ranges::all_of(std::views::iota(std::size_t{0}, op.parameters.size()),
                                       [&](std::size_t i) {
                                         return graph.slot(left, i) == source ||
                                                graph.argument(left, i) == graph.argument(right, i);
                                       });
}

/// An operator that reshapes one view in place leaves its equals as they were.
bool keeps_layout(const Graph& graph, AliasAnalysis& aliasing, ValueId value) {
  return graph.mutating_nodes() == 0 ||
         std::ranges::none_of(aliasing.strided_uses(value),
                              [&graph](UseId use) { return graph.op(graph.user(use)).mutates(); });
}

}  // namespace

bool are_equal_views(const Graph& graph, AliasAnalysis& aliasing, ValueId a, ValueId b) {
  for (std::size_t depth = 0; a != b; ++depth) {
    if (depth == kLongestChain || !made_alike(graph, a, b) || !viewed(graph, b)) return false;
    a = graph.value(viewed(graph, a));
    b = graph.value(viewed(graph, b));
  }
  return keeps_layout(graph, aliasing, a);
}

std::vector<ValueId> equal_views(const Graph& graph, AliasAnalysis& aliasing, ValueId value,
                                 std::size_t& steps) {
  std::vector<ValueId> chain{value};
  while (chain.size() <= kLongestChain && viewed(graph, chain.back()))
    chain.push_back(graph.value(viewed(graph, chain.back())));
  if (chain.size() == 1 || !keeps_layout(graph, aliasing, value)) return {value};
  std::vector<ValueId> equals{chain.back()};
  for (const ValueId view : chain | std::views::reverse | std::views::drop(1)) {
    for (const ValueId source : std::exchange(equals, {})) {
      for (const UseId use : graph.uses(source)) {
        ++steps;
        for (const ValueId other : graph.results(graph.user(use))) {
          if (made_alike(graph, view, other) && viewed(graph, other) == use)
            equals.push_back(other);
        }
      }
    }
  }
  return equals;
}

}  // namespace regraft::impl
