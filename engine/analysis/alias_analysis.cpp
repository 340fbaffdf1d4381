#include "analysis/alias_analysis.hpp"

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <ranges>

namespace regraft::impl {

void AliasAnalysis::walk(ValueId value, const auto& visit) {
  boost::container::small_vector<ValueId, 8> pending{value};
  while (!pending.empty()) {
    const ValueId viewed = pending.back();
    pending.pop_back();
    for (const UseId use : graph_.uses(viewed)) {
      ++steps_;
      visit(use);
      if (graph_.parameter(use).kind.alias.empty()) continue;
      for (const ValueId result : graph_.results(graph_.user(use))) {
        if (aliased_use(graph_, result) == use) pending.push_back(result);
      }
    }
  }
}

std::vector<ValueId> AliasAnalysis::aliases(ValueId value) {
  std::vector<ValueId> all{base(value)};
  walk(all.front(), [&](UseId use) {
    for (const ValueId result : graph_.results(graph_.user(use))) {
      if (aliased_use(graph_, result) == use) all.push_back(result);
    }
  });
  std::ranges::stable_sort(all, [this](ValueId a, ValueId b) {
    return graph_.precedes(graph_.definition(a), graph_.definition(b));
  });
  return all;
}

std::vector<UseId> AliasAnalysis::uses(ValueId value) {
  std::vector<UseId> all;
  walk(base(value), [&all](UseId use) { all.push_back(use); });
  return all;
}

std::span<const UseId> AliasAnalysis::writes(ValueId value) {
  if (graph_.mutating_nodes() == 0) return {};
  return summary(value).writes;
}

std::span<const UseId> AliasAnalysis::releases(ValueId value) {
  if (graph_.mutating_nodes() == 0) return {};
  return summary(value).releases;
}

std::span<const UseId> AliasAnalysis::strided_uses(ValueId value) {
  if (graph_.strided_nodes() == 0) return {};
  return summary(value).strided;
}

void AliasAnalysis::touched(NodeId node) {
  if (summaries_.empty()) return;
  for (const UseId use : graph_.operands(node)) {
    if (notable(use)) summaries_.erase(base(graph_.value(use)));
  }
}

void AliasAnalysis::redirected(UseId use, ValueId before) {
  const bool carries_storage = !graph_.parameter(use).kind.alias.empty();
  if (!carries_storage && !notable(use)) return;
  const Roots from = roots(before);
  const Roots to = roots(graph_.value(use));
  if (from.possible == to.possible && from.certain == to.certain) return;

  bool changes_summaries = notable(use);
  const auto forget_results = [this](NodeId node) {
    for (const ValueId result : graph_.results(node)) {
      if (result.index < roots_.size()) roots_[result.index] = {};
    }
  };
  forget_results(graph_.user(use));
  for (const ValueId result : graph_.results(graph_.user(use))) {
    if (aliased_use(graph_, result) != use) continue;
    walk(result, [&](UseId below) {
      changes_summaries = changes_summaries || notable(below);
      forget_results(graph_.user(below));
    });
  }
  if (!changes_summaries) return;
  summaries_.erase(from.possible);
  summaries_.erase(to.possible);
}

AliasAnalysis::Roots AliasAnalysis::roots(ValueId value) {
  Roots found{value, value};
  boost::container::small_vector<std::pair<ValueId, UseId>, 8> path;
  while (const UseId use = aliased_use(graph_, found.possible)) {
    if (found.possible.index < roots_.size() && roots_[found.possible.index].possible) {
      found = roots_[found.possible.index];
      break;
    }
    path.emplace_back(found.possible, use);
    found = {graph_.value(use), graph_.value(use)};
  }
  steps_ += path.size();
  if (!path.empty()) roots_.resize(graph_.value_capacity());
  for (const auto& [view, use] : path | std::views::reverse) {
    const Traits& traits = graph_.op(graph_.user(use)).traits;
    if (!traits.view && !traits.waits && !graph_.parameter(use).kind.written) found.certain = view;
    roots_[view.index] = found;
  }
  return found;
}

const AliasAnalysis::Summary& AliasAnalysis::summary(ValueId value) {
  static const Summary nothing;
  constexpr std::size_t kWorthRemembering = 16;  // uses

  const ValueId owner = base(value);
  if (const auto known = summaries_.find(owner); known != summaries_.end()) return known->second;
  Summary found;
  std::size_t visited = 0;
  walk(owner, [&](UseId use) {
    ++visited;
    const Operator& op = graph_.op(graph_.user(use));
    if (graph_.parameter(use).kind.written) found.writes.push_back(use);
    if (op.traits.releases) found.releases.push_back(use);
    if (op.role != Role::call) found.escapes.push_back(use);
    const auto same_op = [&](UseId other) { return &graph_.op(graph_.user(other)) == &op; };
    if (op.traits.strided && std::ranges::none_of(found.strided, same_op))
      found.strided.push_back(use);
  });
  const bool empty = found.writes.empty() && found.releases.empty() && found.escapes.empty() &&
                     found.strided.empty();
  if (empty && visited < kWorthRemembering) return nothing;
  std::ranges::sort(found.writes, [this](UseId a, UseId b) {
    return graph_.precedes(graph_.user(a), graph_.user(b));
  });
  return summaries_.emplace(owner, std::move(found)).first->second;
}

bool AliasAnalysis::notable(UseId use) const {
  const Operator& op = graph_.op(graph_.user(use));
  return graph_.parameter(use).kind.written || op.traits.releases || op.traits.strided ||
         op.role != Role::call;
}

}  // namespace regraft::impl
