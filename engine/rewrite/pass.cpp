// A sweep visits the nodes in order. A firing queues the visited nodes whose patterns it may have
// completed: the new nodes, and the users of what changed, as deep as the deepest pattern. That
// reaches the fixpoint of local rules. Conditions and refusals can depend on distant nodes, so
// where there are any, sweeps repeat until one fires nothing.
#include "rewrite/pass.hpp"

#include <algorithm>
#include <utility>

#include "ir/text.hpp"
#include "planning/offers.hpp"

namespace regraft::impl {
namespace {

/// A pass may fire this often, plus so many times for each node that the graph starts with. Far
/// fewer may follow from one node's visit, which is where a cycle spins, so that it is found early.
constexpr std::size_t kBaseFirings = 10'000;
constexpr std::size_t kFiringsPerNode = 20;
constexpr std::size_t kFiringsPerNodeInOneCascade = 2;
/// Likewise for the work of a cascade. That of all passes is the graph's `WorkLimit`.
constexpr std::size_t kBaseStepsInOneCascade = 20'000'000;
constexpr std::size_t kStepsPerNodeInOneCascade = 2'000;

class Worklist {
 public:
  Worklist(const Graph& graph, WorkLimit& work_limit)
      : graph_(graph), work_limit_(work_limit), states_(graph.node_capacity()) {
    work_limit.spend(graph.size());
    stack_.reserve(graph.size());
    for (NodeId node = graph.last(); node; node = graph.previous(node)) {
      stack_.push_back(node);
      states_[node.index] = State::unvisited;
    }
  }

  NodeId pop() {
    while (!stack_.empty()) {
      const NodeId node = stack_.back();
      stack_.pop_back();
      if (std::exchange(states_[node.index], State::done) == State::unvisited) ++progress_;
      if (!graph_.erased(node)) return node;
    }
    return {};
  }

  /// How many of the nodes that the sweep began with it has reached.
  std::size_t progress() const { return progress_; }

  /// Queues the node and its users, `depth` operators deep in all.
  void push(NodeId node, std::size_t depth) {
    work_limit_.spend(1);
    if (node.index >= states_.size()) states_.resize(2 * graph_.node_capacity());
    // The users of a node that the sweep has not reached are still ahead of it too.
    if (graph_.erased(node) || states_[node.index] == State::unvisited) return;
    for (const ValueId result : graph_.results(node)) {
      if (depth <= 1) break;
      for (const UseId use : graph_.uses(result)) push(graph_.user(use), depth - 1);
    }
    if (std::exchange(states_[node.index], State::queued) == State::done) stack_.push_back(node);
  }

  void push(const Journal& journal, std::size_t depth) {
    for (const auto& change : journal.redirected) push(graph_.user(change.subject), depth);
    for (const auto& change : journal.reinferred)
      push(graph_.definition(change.subject), depth + 1);
    for (const NodeId node : journal.created | std::views::reverse) push(node, 1);
  }

 private:
  enum class State : std::uint8_t { done, unvisited, queued };
  const Graph& graph_;
  WorkLimit& work_limit_;
  std::vector<NodeId> stack_;
  std::vector<State> states_;
  std::size_t progress_ = 0;
};

/// Ends a pass that would never end, and names the rules that were still firing.
class Fuel {
 public:
  Fuel(const Graph& graph, const WorkLimit& work_limit)
      : work_limit_(work_limit),
        in_all_(kBaseFirings + (kFiringsPerNode * graph.size())),
        per_cascade_(kBaseFirings + (kFiringsPerNodeInOneCascade * graph.size())),
        steps_per_cascade_(kBaseStepsInOneCascade + (kStepsPerNodeInOneCascade * graph.size())) {}

  void start_sweep() { progress_ = 0; }

  void burn(const Rule& rule, std::size_t progress) {
    if (std::exchange(progress_, progress) != progress) {
      limit_ = std::min(in_all_, used_ + per_cascade_);
      spent_before_ = work_limit_.spent();
    }
    const std::size_t steps = work_limit_.spent() - spent_before_;
    if (++used_ + kWatched <= limit_ && steps <= steps_per_cascade_ / 2) {
      recent_.clear();
      return;
    }
    if (std::ranges::find(recent_, &rule) == recent_.end()) recent_.push_back(&rule);
    if (used_ <= limit_ && steps <= steps_per_cascade_) return;
    std::ranges::sort(recent_, {}, &Rule::name);
    throw Fault(
        recent_.front()->where,
        concat("rewriting does not end: after ", used_ - 1,
               " firings, these rules still fire: ", join(recent_, ", ", &Rule::name)),
        "rules that undo each other, or whose result matches again, need a condition or 'once'");
  }

 private:
  static constexpr std::size_t kWatched = 1000;
  const WorkLimit& work_limit_;
  std::size_t in_all_, per_cascade_, steps_per_cascade_;
  std::size_t spent_before_ = 0;
  std::size_t limit_ = 0;
  std::size_t progress_ = 0;
  std::size_t used_ = 0;
  std::vector<const Rule*> recent_;
};

}  // namespace

Pass::Pass(std::string set, Stage stage, std::vector<const Rule*> rules)
    : set_(std::move(set)),
      stage_(stage),
      rules_(std::move(rules)),
      index_(rules_),
      local_(std::ranges::all_of(rules_, &Rule::local)) {}

void Pass::run_in_order(const Graph& graph, Firing& firing, const Planner& accepts,
                        const Listener& fired) const {
  using Match = std::pair<Firing::Key, NodeId>;
  const Rule& rule = *rules_.front();
  std::vector<Match> matches;
  const auto set_turn = [&firing](std::size_t index, std::size_t count) {
    firing.set_turn(static_cast<double>(index) / static_cast<double>(count));
  };
  for (std::size_t index = 0; const NodeId node : graph.nodes()) {
    set_turn(index++, graph.size());
    if (auto key = firing.key(rule, node)) matches.emplace_back(*std::move(key), node);
  }
  std::ranges::stable_sort(matches, {}, &Match::first);
  for (std::size_t index = 0; const Match& match : matches) {
    set_turn(index++, matches.size());
    if (rule.offer) {
      const auto price = [](const Match& offer) { return offer.first[0]; };
      const std::span alike = std::ranges::equal_range(matches, price(match), {}, price);
      const auto place = static_cast<std::size_t>(&match - alike.data());
      firing.set_accepted(accepts(threshold(price(match), place, alike.size())));
    }
    const NodeId node = match.second;
    if (!graph.erased(node) && firing.attempt(rule, node) && !fired(rule, node)) break;
  }
  firing.set_turn(0);
  firing.set_accepted(true);
}

void Pass::run(const Graph& graph, Firing& firing, const RuleFilter& disabled,
               const Planner& accepts, const Listener& fired) const {
  if (rules_.front()->order || rules_.front()->offer) {
    if (!disabled || !disabled(*rules_.front())) run_in_order(graph, firing, accepts, fired);
    return;
  }
  Fuel fuel(graph, firing.work_limit());
  std::vector<std::uint32_t> candidates;
  for (bool again = true; again;) {
    const std::size_t refusals = firing.refusals();
    bool changed = false;
    fuel.start_sweep();
    Worklist worklist(graph, firing.work_limit());
    while (const NodeId node = worklist.pop()) {
      index_.find(graph, node, candidates);
      const auto found = std::ranges::find_if(candidates, [&](std::uint32_t position) {
        const Rule& rule = *rules_[position];
        return !(disabled && disabled(rule)) && firing.attempt(rule, node);
      });
      if (found == candidates.end()) continue;
      const Rule& rule = *rules_[*found];
      if (!fired(rule, node)) return;
      if (once()) continue;
      changed = true;
      fuel.burn(rule, worklist.progress());
      worklist.push(node, 1);
      worklist.push(firing.journal(), index_.depth());
    }
    again = changed && (!local_ || firing.refusals() != refusals);
  }
}

}  // namespace regraft::impl
