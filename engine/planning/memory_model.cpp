#include "planning/memory_model.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_set.hpp>
#include <cmath>
#include <ranges>

namespace regraft::impl {
namespace {

/// The fields that the types of the graph's structure settle.
Footprint interface_of(const Graph& graph, Prices& prices) {
  Footprint made;
  const auto bytes = [&](ValueId value) { return prices.bytes(graph.type(value)).value_or(0); };
  for (const NodeId node : graph.nodes()) {
    const Operator& op = graph.op(node);
    if (op.role == Role::param) made.weights += bytes(graph.result(node));
    if (op.role == Role::input)
      (graph.in_backward(node) ? made.tangents : made.inputs) += bytes(graph.result(node));
    if (op.traits.persists) {
      for (const ValueId result : graph.results(node)) made.persistent += bytes(result);
    }
    if (op.role == Role::output) {
      for (const UseId use : graph.operands(node)) made.outputs += bytes(graph.value(use));
    }
    if (op.role != Role::grad) continue;
    const auto target = graph.argument(node, 0).as<ValueId>();
    if (graph.op(graph.definition(target)).role == Role::input) made.passed_back += bytes(target);
  }
  return made;
}

}  // namespace

std::optional<Footprint> footprint(Usage& usage, Prices& prices) {
  const Entry total = usage.sums().total();
  if (total.unknown > 0) return std::nullopt;
  const NodeId boundary = usage.graph().boundary();
  const NodeId middle = boundary ? boundary : usage.graph().last();
  const auto bytes = [&](Level Entry::* level) -> Footprint::Bytes {
    return {usage.peak(level, {}, middle), usage.peak(level, middle, {}),
            usage.peak(level, middle, middle), (total.*level).change};
  };
  Footprint made = interface_of(usage.graph(), prices);
  made.all = bytes(&Entry::all);
  made.rest = bytes(&Entry::rest);
  made.delivered = total.delivered;
  made.seconds = total.seconds;
  return made;
}

// A graph's inputs are taken to be earlier graphs' outputs as far as those go, and likewise in
// backward, so that such a tensor counts once.
void StepMemory::walk(const auto& visit) const {
  std::int64_t held = resident_;
  for (const Footprint& call : calls_) held += call.persistent;
  std::vector<std::int64_t> shared;
  std::int64_t unclaimed = 0;
  for (std::size_t i = 0; i < calls_.size(); ++i) {
    const Footprint& call = calls_[i];
    const std::int64_t claimed = std::min(call.inputs, unclaimed);
    unclaimed += call.outputs - claimed;
    shared.push_back(claimed + call.persistent);
    visit(i, false, held - shared[i]);
    held += call.all.carried - shared[i];
  }
  std::int64_t passed = 0;
  for (std::size_t i = calls_.size(); i-- > 0;) {
    const Footprint& call = calls_[i];
    const std::int64_t claimed = std::min(call.tangents, passed);
    passed += call.passed_back - claimed;
    held -= call.all.carried + claimed;
    visit(i, true, held);
    const std::int64_t dropped = i + 1 == calls_.size() ? 0 : call.outputs;
    held += std::max<std::int64_t>(call.all.left - call.tangents - dropped, 0);
  }
}

std::int64_t StepMemory::beside(std::size_t call, bool backward) const {
  std::int64_t found = 0;
  walk([&](std::size_t i, bool direction, std::int64_t bytes) {
    if (i == call && direction == backward) found = bytes;
  });
  return found;
}

std::int64_t StepMemory::peak() const {
  std::int64_t highest = resident_;
  walk([&](std::size_t i, bool backward, std::int64_t bytes) {
    highest =
        std::max(highest, bytes + (backward ? calls_[i].all.backward : calls_[i].all.forward));
  });
  return highest;
}

// One graph's buffers are all its own to plan. Among several, those that they already have are
// reserved too, and each graph plans with a share of what is left.
GlobalMemoryStats StepMemory::global_stats() const {
  GlobalMemoryStats made{.reserved = peak()};
  if (calls_.size() == 1)
    made.reserved = resident_ + std::max(calls_[0].rest.forward, calls_[0].rest.backward);
  double seconds = 0;
  double delivered = 0;
  for (const Footprint& call : calls_) {
    made.weights += call.weights;
    seconds += call.seconds;
    delivered += static_cast<double>(call.delivered);
  }
  made.pace = delivered > 0 ? seconds / delivered : 0;
  return made;
}

const std::optional<StepMemory>& StepMemoryModel::step() {
  if (step_) return *step_;
  std::optional<StepMemory>& made = step_.emplace();
  std::vector<Footprint> calls;
  for (Usage* usage : graphs_) {
    const auto call = footprint(*usage, cost_model_);
    if (!call) return made;
    calls.push_back(*call);
  }
  if (const auto bytes = resident()) made.emplace(std::move(calls), *bytes);
  return made;
}

std::optional<std::int64_t> StepMemoryModel::peak() {
  if (conditions_.peak) return conditions_.peak;
  if (graphs_.size() == 1) return peak(*graphs_[0], {}, {});
  forget();
  const auto& memory = step();
  return memory ? std::optional(memory->peak()) : std::nullopt;
}

std::optional<std::int64_t> StepMemoryModel::peak(Usage& usage, NodeId first, NodeId last) {
  const auto call = static_cast<std::size_t>(std::ranges::find(graphs_, &usage) - graphs_.begin());
  const auto& memory = step();
  if (call == graphs_.size() || !memory || usage.sums().total().unknown > 0) return std::nullopt;
  const Graph& graph = usage.graph();
  const auto in = [&](bool backward, NodeId from, NodeId to) {
    return memory->beside(call, backward) + usage.peak(&Entry::all, from, to);
  };
  if (first && graph.in_backward(first)) return in(true, first, last);
  if (!graph.in_backward(last ? last : graph.last())) return in(false, first, last);
  return std::max(in(false, first, graph.boundary()), in(true, graph.boundary(), last));
}

const std::optional<GlobalMemoryStats>& StepMemoryModel::global_stats() {
  if (!conditions_.whole_step) return conditions_.global_stats;
  if (global_stats_) return *global_stats_;
  if (effort() > 0) return global_stats_.emplace();
  forget();
  const auto& memory = step();
  return global_stats_.emplace(memory ? std::optional(memory->global_stats()) : std::nullopt);
}

std::optional<double> StepMemoryModel::share(const Usage& usage) {
  const auto& agreed = global_stats();
  if (!agreed) return std::nullopt;
  const auto [known, added] = weights_.try_emplace(&usage);
  if (added) known->second = interface_of(usage.graph(), cost_model_).weights;
  return known->second >= agreed->weights
             ? 1
             : static_cast<double>(known->second) / static_cast<double>(agreed->weights);
}

std::optional<std::int64_t> StepMemoryModel::resident() {
  boost::unordered_flat_set<Term> seen;
  Size total;
  for (const Usage* usage : graphs_) {
    const Graph& graph = usage->graph();
    for (const NodeId node : graph.nodes()) {
      if (graph.op(node).role != Role::param || !seen.insert(graph.argument(node, 0)).second)
        continue;
      const auto bytes = cost_model_.resident(graph, node);
      if (!bytes) return std::nullopt;
      total = total + Size(*bytes);
    }
  }
  if (total.constant() > kMostBytes)
    throw ArithmeticError("the parameters take more than 2^56 bytes");
  return total.constant();
}

}  // namespace regraft::impl
