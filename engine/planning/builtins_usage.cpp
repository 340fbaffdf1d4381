#include "planning/builtins_usage.hpp"

#include <array>

#include "planning/memory_model.hpp"

namespace regraft::impl {
namespace {

using namespace sort;

Term or_unknown(const auto& answer) { return answer ? Term(*answer) : Unknown(); }

void note_local(const Call& call, std::string_view function) {
  if (Observations* observations = call.context().observations) observations->local = function;
}

/// The first two arguments, in execution order.
std::pair<NodeId, NodeId> range(const Call& call) {
  const NodeId a = call.node(0);
  const NodeId b = call.node(1);
  return call.graph().precedes(b, a) ? std::pair(b, a) : std::pair(a, b);
}

Term peak(const Call& call, std::string_view function, std::pair<NodeId, NodeId> nodes) {
  note_local(call, function);
  return or_unknown(
      call.context().memory_model->peak(*call.context().usage, nodes.first, nodes.second));
}

Term live_bytes(const Call& call) { return peak(call, "live_bytes", {call.node(0), call.node(0)}); }
Term peak_from(const Call& call) { return peak(call, "peak_bytes", {call.node(0), {}}); }
Term peak_between(const Call& call) { return peak(call, "peak_bytes", range(call)); }

Term step_peak(const Call& call) {
  note_local(call, "peak_bytes");
  return or_unknown(call.context().memory_model->peak());
}

/// A collective's sizes are the same on all ranks, and so is its cost.
const std::optional<NodeCost>& priced(const Call& call, std::string_view function) {
  if (!call.graph().op(call.node(0)).traits.collective) note_local(call, function);
  return call.context().usage->cost(call.node(0));
}

Term node_cost(const Call& call) {
  const auto& cost = priced(call, "cost");
  if (!cost) return Unknown();
  return call.graph().op(call.node(0)).traits.collective ? cost->link_seconds : cost->seconds;
}

Term scratch_bytes(const Call& call) {
  const auto& cost = priced(call, "scratch_bytes");
  return cost ? Term(cost->scratch) : Unknown();
}

Entry over(const Call& call) {
  const auto [first, last] = range(call);
  return call.context().usage->sums().over(first, last);
}

Term cost_between(const Call& call) {
  note_local(call, "cost");
  const Entry entry = over(call);
  return entry.unknown > 0 ? Unknown() : Term(entry.seconds);
}

Term buffers(const Call& call, std::pair<NodeId, NodeId> nodes) {
  if (call.context().usage->diverged) note_local(call, "buffer_bytes");
  return call.context().usage->peak(&Entry::buffers, nodes.first, nodes.second);
}

Term buffers_from(const Call& call) { return buffers(call, {call.node(0), {}}); }
Term all_buffers(const Call& call) { return buffers(call, {}); }
Term buffers_between(const Call& call) { return buffers(call, range(call)); }

Term reserved_bytes(const Call& call) {
  const auto& global_stats = call.context().memory_model->global_stats();
  return global_stats ? Term(global_stats->reserved) : Unknown();
}

Term step_share(const Call& call) {
  return or_unknown(call.context().memory_model->share(*call.context().usage));
}

Term agreed_cost(const Call& call) {
  if (call.context().usage->diverged) note_local(call, "agreed_cost");
  const auto& global_stats = call.context().memory_model->global_stats();
  return global_stats ? Term(global_stats->pace * static_cast<double>(over(call).delivered))
                      : Unknown();
}

Term estimate(const Call& call) {
  note_local(call, "estimate");
  return call[0].is<Size>() ? or_unknown(call.context().memory_model->cost_model().number(call[0]))
                            : call[0];
}

Term effort(const Call& call) { return call.context().memory_model->effort(); }

Term short_of_memory(const Call& call) { return call.context().memory_model->effort() > 0; }
Term exhausted(const Call& call) { return call.context().memory_model->effort() >= 1; }

Term accepted(const Call& call) {
  const Observations* observations = call.context().observations;
  return observations == nullptr || observations->accepted;
}

Term whole_step(const Call& call) { return call.context().memory_model->whole_step(); }

Term trial(const Call& call) {
  const EvalContext& context = call.context();
  if (context.cost_model == nullptr) return Unknown();
  const auto* named = call[0].get<GraphName>();
  const Graph* body = named != nullptr ? context.module->find_graph(named->name) : nullptr;
  if (body == nullptr) throw Misuse("a graph", call[0], call.graph());
  note_local(call, "trial");
  call.spend(body->size());
  return context.cost_model->trial(*body, call.list(1));
}

/// Options and cost formulas are evaluated with no graph to ask about.
template <Term (*Function)(const Call&)>
Term in_step(const Call& call) {
  return call.context().memory_model != nullptr ? Function(call) : Unknown();
}

constexpr std::array kBuiltins = std::to_array<Builtin>({
    {"live_bytes", {kNode}, kNumber, in_step<live_bytes>},
    {"peak_bytes", {kNode, kNode}, kNumber, in_step<peak_between>},
    {"peak_bytes", {kNode}, kNumber, in_step<peak_from>},
    {"peak_bytes", {}, kNumber, in_step<step_peak>},
    {"scratch_bytes", {kNode}, kNumber, in_step<scratch_bytes>},
    {"cost", {kNode}, kNumber, in_step<node_cost>},
    {"cost", {kNode, kNode}, kNumber, in_step<cost_between>},
    {"buffer_bytes", {kNode, kNode}, kNumber, in_step<buffers_between>},
    {"buffer_bytes", {kNode}, kNumber, in_step<buffers_from>},
    {"buffer_bytes", {}, kNumber, in_step<all_buffers>},
    {"reserved_bytes", {}, kNumber, in_step<reserved_bytes>},
    {"estimate", {kNumber}, kNumber, in_step<estimate>},
    {"trial", {kWord, kList}, kList, trial},
    {"effort", {}, kNumber, in_step<effort>},
    {"short_of_memory", {}, kTruth, in_step<short_of_memory>},
    {"exhausted", {}, kTruth, in_step<exhausted>},
    {"accepted", {}, kTruth, accepted},
    {"whole_step", {}, kTruth, in_step<whole_step>},
    {"step_share", {}, kNumber, in_step<step_share>},
    {"agreed_cost", {kNode, kNode}, kNumber, in_step<agreed_cost>},
});

}  // namespace

std::span<const Builtin> usage_builtins() { return kBuiltins; }

}  // namespace regraft::impl
