#include "rewrite/rule_index.hpp"

#include <algorithm>

namespace regraft::impl {
namespace {

/// Past this many variants, a rule is filed under a shorter chain.
constexpr std::size_t kMostChains = 16;

/// The number of operators along the deepest path that the steps test, from any slot.
std::size_t deepest(std::span<const Step> steps, std::vector<std::size_t>& depths) {
  std::size_t found = 0;
  for (const Step& step : steps) {
    const bool call = step.form == Step::Form::call;
    const std::size_t depth = depths[step.slot] + (call ? 1 : 0);
    std::fill_n(depths.begin() + step.first, call ? step.op->parameters.size() : step.count, depth);
    found = std::max(found, depth);
    for (const auto& branch : step.branches) found = std::max(found, deepest(branch, depths));
  }
  return found;
}

}  // namespace

RuleIndex::RuleIndex(std::span<const Rule* const> rules) {
  for (std::uint32_t position = 0; position < rules.size(); ++position) {
    const Rule& rule = *rules[position];
    for (const Chain& chain : chains(rule.steps, Rule::kRoot)) add(chain, position);
    std::vector<std::size_t> depths(rule.frame_size);
    depth_ = std::max(depth_, deepest(rule.steps, depths));
  }
}

void RuleIndex::find(const Graph& graph, NodeId node, std::vector<std::uint32_t>& found) const {
  found.assign(states_[0].rules.begin(), states_[0].rules.end());
  const std::uint32_t op = graph.op(node).id;
  if (op >= roots_.size() || roots_[op] == 0) return;
  visit(graph, node, roots_[op], found);
  if (found.size() < 2) return;
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
}

/// Chains of which any match of `slot` has at least one. The first link's parameter is left unset.
std::vector<RuleIndex::Chain> RuleIndex::chains(std::span<const Step> steps, Slot slot) {
  const auto step = std::ranges::find_if(steps, [slot](const Step& candidate) {
    return candidate.slot == slot &&
           (candidate.form == Step::Form::call || candidate.form == Step::Form::choice);
  });
  if (step == steps.end()) return {Chain()};
  std::vector<Chain> all;
  for (const auto& branch : step->branches)
    std::ranges::move(chains(branch, slot), std::back_inserter(all));
  if (step->form == Step::Form::choice) return all;

  const Chain head{{0, step->op->id}};
  all = {head};
  std::size_t longest = 0;
  // The target of a gradient is no operand, so `visit` could not follow it.
  const std::uint32_t first = step->op->role == Role::grad ? 1 : 0;
  for (std::uint32_t parameter = first; parameter < step->op->parameters.size(); ++parameter) {
    const auto below = chains({step + 1, steps.end()}, step->first + parameter);
    const std::size_t length = std::ranges::min(below, {}, &Chain::size).size();
    if (length <= longest || below.size() > kMostChains) continue;
    longest = length;
    all.clear();
    const bool swaps = step->op->traits.commutative && parameter < 2;
    for (const std::uint32_t taken : swaps ? std::vector{0U, 1U} : std::vector{parameter}) {
      for (const Chain& tail : below) {
        Chain& chain = all.emplace_back(head);
        chain.insert(chain.end(), tail.begin(), tail.end());
        chain[1].parameter = taken;
      }
    }
  }
  return all;
}

std::uint64_t RuleIndex::key(StateId state, Link link) {
  return (std::uint64_t{state} << 40U) ^ (std::uint64_t{link.parameter} << 30U) ^ link.op;
}

void RuleIndex::add(const Chain& chain, std::uint32_t rule) {
  StateId state = 0;
  for (const Link& link : chain) {
    if (state == 0 && link.op >= roots_.size()) roots_.resize(link.op + 1);
    if (state != 0 && std::ranges::count(states_[state].parameters, link.parameter) == 0) {
      states_[state].parameters.push_back(link.parameter);
    }
    StateId& next = state == 0 ? roots_[link.op] : edges_[key(state, link)];
    if (next == 0) {
      next = static_cast<StateId>(states_.size());
      states_.emplace_back();
    }
    state = next;
  }
  std::vector<std::uint32_t>& filed = states_[state].rules;
  if (filed.empty() || filed.back() != rule) filed.push_back(rule);
}

void RuleIndex::visit(const Graph& graph, NodeId node, StateId state,
                      std::vector<std::uint32_t>& found) const {
  for (const std::uint32_t rule : states_[state].rules) found.push_back(rule);
  for (const std::uint32_t parameter : states_[state].parameters) {
    const UseId use = graph.slot(node, parameter);
    if (!graph.holds_value(use)) continue;
    const NodeId below = graph.definition(graph.value(use));
    const auto edge = edges_.find(key(state, {parameter, graph.op(below).id}));
    if (edge != edges_.end()) visit(graph, below, edge->second, found);
  }
}

}  // namespace regraft::impl
