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

class Simulation {
 public:
  Simulation(std::span<const GraphCall> calls, const Profile& profile)
      : calls_(calls), profile_(profile) {}

  Plan run(const StepMemory& memory) && {
    for (std::size_t i = 0; i < calls_.size(); ++i) run(i, false, memory.beside(i, false));
    for (std::size_t i = calls_.size(); i-- > 0;) run(i, true, memory.beside(i, true));
    for (std::size_t i = 0; i < plan_.moments.size(); ++i) add_allocations(i);
    plan_.peak = static_cast<std::size_t>(
        std::ranges::max_element(plan_.moments, {}, &Plan::Moment::live_bytes) -
        plan_.moments.begin());
    plan_.resident_bytes = memory.resident();
    plan_.outside_seconds = profile_.outside_seconds;
    return std::move(plan_);
  }

 private:
  void run(std::size_t call, bool backward, std::int64_t beside) {
    Usage& usage = *calls_[call].usage;
    const Graph& graph = usage.graph();
    for (const NodeId node : graph.nodes()) {
      if (graph.in_backward(node) != backward) continue;
      const NodeCost cost = usage.cost(node).value_or(NodeCost());
      const Operator& op = graph.op(node);
      Plan::Moment moment{.place = {&graph, node}, .call = call};
      moment.stall = {clock_, std::max(ready_time(graph, node) - clock_, 0.0)};
      moment.work = {moment.stall.end(), cost.seconds};
      clock_ = moment.work.end();
      if (op.traits.collective) {
        moment.link = {std::max(clock_, link_free_), cost.link_seconds};
        finished_[moment.place] = link_free_ = moment.link.end();
        ++plan_.collectives[op.name];
      }
      moment.live_bytes = beside + usage.peak(&Entry::all, node, node);
      moment.buffer_bytes = usage.peak(&Entry::buffers, node, node);
      plan_.compute_seconds += cost.seconds;
      plan_.link_seconds += cost.link_seconds;
      plan_.exposed_seconds += moment.stall.seconds;
      if (op.role == Role::call) count_call(calls_[call], node);
      indices_[{call, node.index}] = plan_.moments.size();
      plan_.moments.push_back(moment);
    }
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
  double ready_time(const Graph& graph, NodeId node) const {
    if (graph.op(node).role == Role::output || node == graph.last()) return link_free_;
    double ready = 0;
    for (const UseId use : graph.operands(node)) {
      const auto found = finished_.find({&graph, graph.definition(graph.value(use))});
      if (found != finished_.end()) ready = std::max(ready, found->second);
    }
    return ready;
  }

  void count_call(const GraphCall& call, NodeId node) {
    ++plan_.calls;
    if (!profile_.operators.empty())
      plan_.measured += profile_.operators.count(call.costs->signature(call.usage->graph(), node));
  }

  std::span<const GraphCall> calls_;
  const Profile& profile_;
  Plan plan_;
  double clock_ = 0, link_free_ = 0;
  std::map<Place, double> finished_;
  /// Of the moments, by call and node.
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> indices_;
};

Plan diagnosing(const RuleSet& rules, const auto& make) try {
  return make();
} catch (const Fault& fault) {
  throw Error(rules.sources.diagnose(fault));
} catch (const ArithmeticError& error) {
  throw Error({.message = concat("in a size of the graph, ", error.what())});
}

}  // namespace

Plan make_plan(Module& module, const RuleSet& rules, const Conditions& conditions) {
  return diagnosing(rules, [&] {
    const TypeOracle no_oracle;
    Workspaces workspaces(module, rules.formulas, no_oracle, conditions);
    StepMemoryModel& model = workspaces.memory_model;
    std::vector<GraphCall> calls;
    for (Usage* usage : model.graphs()) calls.push_back({usage, &model.cost_model()});
    const auto& memory = model.step();
    if (!memory) throw unknown_size(calls);
    return Simulation(calls, conditions.profile).run(*memory);
  });
}

Plan make_plan(std::span<const std::pair<Module*, Conditions>> calls, const RuleSet& rules,
               std::int64_t resident) {
  return diagnosing(rules, [&] {
    const TypeOracle no_oracle;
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
    return Simulation(graphs, calls.front().second.profile).run({footprints, resident});
  });
}

}  // namespace regraft::impl
