#include "analysis/storage.hpp"

#include <algorithm>
#include <boost/container/small_vector.hpp>

namespace regraft {
namespace {

/// Calls `visit` with each use of the storage until it returns true, and says whether it did.
bool any_use(const Graph& graph, ValueId value, const auto& visit) {
  boost::container::small_vector<ValueId, 8> pending{base(graph, value)};
  while (!pending.empty()) {
    const ValueId viewed = pending.back();
    pending.pop_back();
    for (const UseId use : graph.uses(viewed)) {
      if (visit(use)) return true;
      if (graph.parameter(use).kind.alias.empty()) continue;
      for (const ValueId result : graph.results(graph.user(use))) {
        if (aliased_use(graph, result) == use) pending.push_back(result);
      }
    }
  }
  return false;
}

ValueId certain_base(const Graph& graph, ValueId value) {
  while (const UseId use = aliased_use(graph, value)) {
    const Traits& traits = graph.op(graph.user(use)).traits;
    if (!traits.view && !traits.waits && !graph.parameter(use).kind.written) break;
    value = graph.value(use);
  }
  return value;
}

}  // namespace

ValueId base(const Graph& graph, ValueId value) {
  while (const UseId use = aliased_use(graph, value)) value = graph.value(use);
  return value;
}

bool same_storage(const Graph& graph, ValueId a, ValueId b) {
  return certain_base(graph, a) == certain_base(graph, b);
}

std::vector<ValueId> aliases(const Graph& graph, ValueId value) {
  std::vector<ValueId> all{base(graph, value)};
  for (const UseId use : storage_uses(graph, value)) {
    for (const ValueId result : graph.results(graph.user(use))) {
      if (aliased_use(graph, result) == use) all.push_back(result);
    }
  }
  std::ranges::stable_sort(all, [&graph](ValueId a, ValueId b) {
    return graph.precedes(graph.definition(a), graph.definition(b));
  });
  return all;
}

std::vector<UseId> storage_uses(const Graph& graph, ValueId value) {
  std::vector<UseId> all;
  any_use(graph, value, [&all](UseId use) {
    all.push_back(use);
    return false;
  });
  return all;
}

bool external(const Graph& graph, ValueId value) {
  return graph.op(graph.definition(base(graph, value))).role != Role::call;
}

bool escapes(const Graph& graph, ValueId value) {
  return any_use(graph, value,
                 [&graph](UseId use) { return graph.op(graph.user(use)).role != Role::call; });
}

std::vector<NodeId> writers(const Graph& graph, ValueId value) {
  std::vector<NodeId> all;
  if (graph.mutating_nodes() == 0) return all;
  for (const UseId use : storage_uses(graph, value)) {
    if (graph.parameter(use).kind.written) all.push_back(graph.user(use));
  }
  return all;
}

}  // namespace regraft
