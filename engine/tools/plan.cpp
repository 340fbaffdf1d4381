#include "tools/plan.hpp"

#include <algorithm>
#include <ranges>

#include "ir/text.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl {
namespace {

class Simulation {
 public:
  Simulation(StepMemoryModel& memory_model, const Profile& profile)
      : memory_model_(memory_model), profile_(profile) {}

  Plan run() && {
    if (!memory_model_.step()) throw unknown_size();
    const StepMemory memory = memory_model_.step().value_or(StepMemory({}, 0));
    const std::size_t count = memory_model_.graphs().size();
    for (std::size_t i = 0; i < count; ++i)
      run(*memory_model_.graphs()[i], false, memory.beside(i, false));
    for (std::size_t i = count; i-- > 0;)
      run(*memory_model_.graphs()[i], true, memory.beside(i, true));
    plan_.peak = static_cast<std::size_t>(
        std::ranges::max_element(plan_.moments, {}, &Plan::Moment::live_bytes) -
        plan_.moments.begin());
    plan_.resident_bytes = memory.resident();
    plan_.outside_seconds = profile_.outside_seconds;
    return std::move(plan_);
  }

 private:
  void run(Usage& usage, bool backward, std::int64_t beside) {
    const Graph& graph = usage.graph();
    for (const NodeId node : graph.nodes()) {
      if (graph.in_backward(node) != backward) continue;
      const NodeCost cost = usage.cost(node).value_or(NodeCost());
      const Operator& op = graph.op(node);
      Plan::Moment moment{{&graph, node}};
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
      if (op.role == Role::call) count_call(graph, node);
      plan_.moments.push_back(moment);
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

  void count_call(const Graph& graph, NodeId node) {
    ++plan_.calls;
    if (!profile_.operators.empty())
      plan_.measured += profile_.operators.count(memory_model_.cost_model().signature(graph, node));
  }

  Error unknown_size() const {
    std::string culprit;
    for (Usage* usage : memory_model_.graphs()) {
      const auto nodes = usage->graph().nodes();
      const auto found =
          std::ranges::find_if(nodes, [usage](NodeId node) { return !usage->cost(node); });
      if (found != nodes.end() && culprit.empty()) culprit = print(usage->graph(), *found);
    }
    return Error({.message = concat("a plan needs a number for each size, and has none for ",
                                    trimmed(culprit)),
                  .hint = "give each symbol's number, as in --size s0=512"});
  }

  StepMemoryModel& memory_model_;
  const Profile& profile_;
  Plan plan_;
  double clock_ = 0, link_free_ = 0;
  std::map<Place, double> finished_;
};

}  // namespace

Plan make_plan(Module& module, const RuleSet& rules, const Conditions& conditions) try {
  const TypeOracle no_oracle;
  Workspaces workspaces(module, rules.formulas, no_oracle, conditions);
  return Simulation(workspaces.memory_model, conditions.profile).run();
} catch (const Fault& fault) {
  throw Error(rules.sources.diagnose(fault));
} catch (const ArithmeticError& error) {
  throw Error({.message = concat("in a size of the graph, ", error.what())});
}

}  // namespace regraft::impl
