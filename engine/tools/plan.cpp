#include "tools/plan.hpp"

#include <algorithm>
#include <deque>
#include <ranges>

#include "ir/text.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl {
namespace {

struct GraphCall {
  Usage* usage;
  CostModel* costs;
};

Error unknown_size(std::span<const GraphCall> calls) {
  std::string culprit;
  for (const GraphCall& call : calls) {
    const auto nodes = call.usage->graph().nodes();
    const auto found =
        std::ranges::find_if(nodes, [&call](NodeId node) { return !call.usage->cost(node); });
    if (found != nodes.end() && culprit.empty()) culprit = print(call.usage->graph(), *found);
  }
  return Error({.message = concat("a plan needs a number for each size, and has none for ",
                                  trimmed(culprit)),
                .hint = "give each symbol's number, as in --size s0=512"});
}

/// A message is a collective with an effect, whose last arguments are the other stage and the
/// group.
std::optional<std::size_t> peer_of(const Graph& graph, NodeId node) {
  const Operator& op = graph.op(node);
  if (!op.traits.collective || op.traits.pure || op.parameters.size() < 2) return std::nullopt;
  const Term peer = graph.argument(node, op.parameters.size() - 2);
  return peer.is<std::int64_t>() ? std::optional(peer.as<std::int64_t>()) : std::nullopt;
}

/// By sender and receiver, when each message that has been sent arrives.
using Arrivals = std::map<std::pair<std::size_t, std::size_t>, std::vector<double>>;

class Simulation {
 public:
  /// Without `arrivals`, the other stages are taken never to keep this one waiting.
  Simulation(std::vector<GraphCall> calls, const Profile& profile, const StepMemory& memory,
             Arrivals* arrivals = nullptr, std::size_t stage = 0)
      : calls_(std::move(calls)), profile_(profile), arrivals_(arrivals), stage_(stage) {
    for (std::size_t i = 0; i < calls_.size(); ++i) list(i, false, memory.beside(i, false));
    for (std::size_t i = calls_.size(); i-- > 0;) list(i, true, memory.beside(i, true));
    plan_.resident_bytes = memory.resident();
    plan_.outside_seconds = profile_.outside_seconds;
  }

  /// Goes on until it needs a message that has not been sent. Tells whether it got any further.
  bool advance() {
    const std::size_t before = next_;
    while (!ended() && time(plan_.moments[next_])) ++next_;
    return next_ > before;
  }
  bool ended() const { return next_ == plan_.moments.size(); }

  Plan finish() && {
    advance();
    for (std::size_t i = 0; i < plan_.moments.size(); ++i) add_allocations(i);
    plan_.peak = static_cast<std::size_t>(
        std::ranges::max_element(plan_.moments, {}, &Plan::Moment::live_bytes) -
        plan_.moments.begin());
    return std::move(plan_);
  }

 private:
  void list(std::size_t call, bool backward, std::int64_t beside) {
    Usage& usage = *calls_[call].usage;
    const Graph& graph = usage.graph();
    for (const NodeId node : graph.nodes()) {
      if (graph.in_backward(node) != backward) continue;
      if (graph.op(node).role == Role::call) count_call(calls_[call], node);
      indices_[{call, node.index}] = plan_.moments.size();
      plan_.moments.push_back({.place = {&graph, node},
                               .live_bytes = beside + usage.peak(&Entry::all, node, node),
                               .buffer_bytes = usage.peak(&Entry::buffers, node, node),
                               .call = call});
    }
  }

  bool time(Plan::Moment& moment) {
    const auto& [graph, node] = moment.place;
    const std::optional<double> ready = ready_time(*graph, node);
    if (!ready) return false;
    const NodeCost cost = calls_[moment.call].usage->cost(node).value_or(NodeCost());
    moment.stall = {clock_, std::max(*ready - clock_, 0.0)};
    moment.work = {moment.stall.end(), cost.seconds};
    clock_ = moment.work.end();
    plan_.compute_seconds += cost.seconds;
    plan_.link_seconds += cost.link_seconds;
    plan_.exposed_seconds += moment.stall.seconds;
    if (!graph->op(node).traits.collective) return true;
    ++plan_.collectives[graph->op(node).name];
    const auto peer = arrivals_ == nullptr ? std::nullopt : peer_of(*graph, node);
    if (peer && graph->result_count(node) > 0) {
      expected_[moment.place] = {*peer, received_[*peer]++};
      return true;
    }
    moment.link = {std::max(clock_, link_free_), cost.link_seconds};
    finished_[moment.place] = link_free_ = moment.link.end();
    if (peer) (*arrivals_)[{stage_, *peer}].push_back(link_free_);
    return true;
  }

  void add_allocations(std::size_t owner) {
    const Plan::Moment& moment = plan_.moments[owner];
    const auto index = [&](NodeId node) { return indices_.at({moment.call, node.index}); };
    for (const Usage::Span& span : calls_[moment.call].usage->spans(moment.place.node)) {
      const auto last = span.last ? std::optional(index(span.last)) : std::nullopt;
      plan_.allocations.push_back({owner, index(span.first), last, span.bytes, span.buffer});
    }
  }

  /// A direction does not end while a collective is under way.
  std::optional<double> ready_time(const Graph& graph, NodeId node) const {
    if (graph.op(node).role == Role::output || node == graph.last()) return link_free_;
    double ready = 0;
    for (const UseId use : graph.operands(node)) {
      const Place source{&graph, graph.definition(graph.value(use))};
      if (const auto found = finished_.find(source); found != finished_.end())
        ready = std::max(ready, found->second);
      if (const auto found = expected_.find(source); found != expected_.end()) {
        const auto [peer, number] = found->second;
        const std::vector<double>& sent = (*arrivals_)[{peer, stage_}];
        if (number >= sent.size()) return std::nullopt;
        ready = std::max(ready, sent[number]);
      }
    }
    return ready;
  }

  void count_call(const GraphCall& call, NodeId node) {
    ++plan_.calls;
    if (!profile_.operators.empty())
      plan_.measured += profile_.operators.count(call.costs->signature(call.usage->graph(), node));
  }

  std::vector<GraphCall> calls_;
  const Profile& profile_;
  Arrivals* arrivals_;
  std::size_t stage_;
  Plan plan_;
  std::size_t next_ = 0;
  /// Of each receive, the sender and the number among its messages. And how many each has had.
  std::map<Place, std::pair<std::size_t, std::size_t>> expected_;
  std::map<std::size_t, std::size_t> received_;
  double clock_ = 0, link_free_ = 0;
  std::map<Place, double> finished_;
  /// Of the moments, by call and node.
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> indices_;
};

auto diagnosing(const RuleSet& rules, const auto& make) try {
  return make();
} catch (const Fault& fault) {
  throw Error(rules.sources.diagnose(fault));
} catch (const ArithmeticError& error) {
  throw Error({.message = concat("in a size of the graph, ", error.what())});
}

Simulation simulate(Workspaces& workspaces, const Conditions& conditions,
                    Arrivals* arrivals = nullptr, std::size_t stage = 0) {
  StepMemoryModel& model = workspaces.memory_model;
  std::vector<GraphCall> calls;
  for (Usage* usage : model.graphs()) calls.push_back({usage, &model.cost_model()});
  const auto& memory = model.step();
  if (!memory) throw unknown_size(calls);
  return {std::move(calls), conditions.profile, *memory, arrivals, stage};
}

}  // namespace

Plan make_plan(Module& module, const RuleSet& rules, const Conditions& conditions) {
  return diagnosing(rules, [&] {
    const Oracle no_oracle;
    Workspaces workspaces(module, rules.formulas, no_oracle, conditions);
    return simulate(workspaces, conditions).finish();
  });
}

std::set<std::size_t> other_stages(const Module& module) {
  std::set<std::size_t> found;
  for (const Graph& graph : module.graphs) {
    for (const NodeId node : graph.nodes()) {
      if (const auto peer = peer_of(graph, node)) found.insert(*peer);
    }
  }
  return found;
}

std::vector<Plan> make_plans(std::span<const PlannedStage> stages) {
  const Oracle no_oracle;
  Arrivals arrivals;
  std::deque<Workspaces> workspaces;
  std::deque<Simulation> all;
  for (const auto& [module, rules, conditions] : stages) {
    all.push_back(diagnosing(*rules, [&] {
      Workspaces& own = workspaces.emplace_back(*module, rules->formulas, no_oracle, *conditions);
      return simulate(own, *conditions, &arrivals, all.size());
    }));
  }
  while (std::ranges::count_if(all, &Simulation::advance) > 0) {
  }
  if (!std::ranges::all_of(all, &Simulation::ended))
    throw Error({.message = "a stage would wait for a message that is never sent",
                 .hint = "regraft prove names it"});
  std::vector<Plan> plans;
  plans.reserve(all.size());
  for (Simulation& each : all) plans.push_back(std::move(each).finish());
  return plans;
}

Plan make_plan(std::span<const std::pair<Module*, Conditions>> calls, const RuleSet& rules,
               std::int64_t resident) {
  return diagnosing(rules, [&] {
    const Oracle no_oracle;
    std::deque<Workspaces> workspaces;
    std::vector<GraphCall> graphs;
    std::vector<Footprint> footprints;
    for (const auto& [module, conditions] : calls) {
      Workspaces& own = workspaces.emplace_back(*module, rules.formulas, no_oracle, conditions);
      graphs.push_back({&own.all.back().usage, &own.memory_model.cost_model()});
      const auto known = footprint(*graphs.back().usage, *graphs.back().costs);
      if (!known) throw unknown_size(graphs);
      footprints.push_back(*known);
    }
    return Simulation(graphs, calls.front().second.profile, {footprints, resident}).finish();
  });
}

}  // namespace regraft::impl
