#include "executor/absent_tangents.hpp"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace regraft::impl::runtime {
namespace {

/// Which tangents a value is computed from. The later one wins.
enum class Source : std::uint8_t { none, absent, given };

}  // namespace

std::set<std::string> values_to_clear(const Graph& graph, const std::set<std::size_t>& absent) {
  std::vector<Source> sources(graph.value_capacity());
  std::set<std::string> cleared;
  for (std::size_t tangents = 0; const NodeId node : graph.nodes()) {
    if (!graph.in_backward(node)) continue;
    const Operator& op = graph.op(node);
    Source source = Source::none;
    if (op.role == Role::input)
      source = absent.contains(tangents++) ? Source::absent : Source::given;
    if (op.name == "comm.receive") source = Source::given;
    for (const UseId use : graph.operands(node))
      source = std::max(source, sources[graph.value(use).index]);
    const bool leaves = op.role == Role::grad || op.name.starts_with("comm.");
    if (leaves && source == Source::absent) source = Source::given;
    for (const UseId use : graph.operands(node)) {
      const ValueId value = graph.value(use);
      if (source == Source::given && sources[value.index] == Source::absent &&
          graph.op(graph.definition(value)).role != Role::input)
        cleared.emplace(graph.name(value));
      if (source == Source::given && op.mutates()) sources[value.index] = source;
    }
    for (const ValueId result : graph.results(node)) {
      if (graph.type(result).is<TensorType>()) sources[result.index] = source;
    }
  }
  return cleared;
}

}  // namespace regraft::impl::runtime
