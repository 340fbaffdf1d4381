#include "rewrite/ordering.hpp"

#include <algorithm>
#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/topological_sort.hpp>
#include <set>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

/// The rules of one set that share a stage and a phase.
struct Segment {
  const SetPlan* set;
  Stage stage;
  std::ptrdiff_t phase;
  std::vector<const Rule*> rules = {};
};

std::vector<Segment> segments_of(std::span<const SetPlan> sets, std::span<const Where> phases) {
  std::vector<Segment> segments;
  for (const SetPlan& set : sets) {
    for (const auto& [rule, placement] : set.rules) {
      const Segment key{&set, placement.stage,
                        std::ranges::find(phases, placement.phase) - phases.begin()};
      const auto found = std::ranges::find_if(segments, [&key](const Segment& other) {
        return other.set == key.set && other.stage == key.stage && other.phase == key.phase;
      });
      (found == segments.end() ? segments.emplace_back(key) : *found).rules.push_back(rule);
    }
  }
  std::ranges::stable_sort(segments, {},
                           [](const Segment& s) { return std::pair(s.stage, s.phase); });
  return segments;
}

/// Calls `visit(declarer, named, after, where)` for each ordering that relates two segments.
void for_each_ordering(const std::vector<Segment>& segments, const auto& visit) {
  for (std::size_t i = 0; i < segments.size(); ++i) {
    for (const ast::Ordering& ordering : segments[i].set->orderings) {
      for (std::size_t j = 0; j < segments.size(); ++j) {
        const auto name = std::ranges::find(ordering.sets, segments[j].set->name);
        if (name == ordering.sets.end() || segments[j].stage != segments[i].stage) continue;
        if (ordering.within_phase && segments[j].phase != segments[i].phase) continue;
        visit(i, j, ordering.after, *name);
      }
    }
  }
}

/// A segment that must follow a later one first drops behind it, so that the sets in between keep
/// their places.
void drop_behind_predecessors(std::vector<Segment>& segments) {
  const std::vector<Segment> before = segments;
  for_each_ordering(before, [&segments](std::size_t i, std::size_t j, bool after, Where /*name*/) {
    if (after && i < j) segments[i].phase = std::max(segments[i].phase, segments[j].phase);
  });
  std::ranges::stable_sort(segments, {},
                           [](const Segment& s) { return std::pair(s.stage, s.phase); });
}

/// The search finishes each segment right after those that it needs, and otherwise keeps the order.
std::vector<std::size_t> running_order(const std::vector<Segment>& segments) {
  boost::adjacency_list<> needs(segments.size());
  Where culprit;
  for_each_ordering(segments, [&](std::size_t i, std::size_t j, bool after, Where name) {
    boost::add_edge(after ? i : j, after ? j : i, needs);
    culprit = name;
  });
  std::vector<std::size_t> order;
  try {
    boost::topological_sort(needs, std::back_inserter(order));
  } catch (const boost::not_a_dag&) {
    throw Fault(culprit, "the 'before' and 'after' of these rule sets form a cycle");
  }
  return order;
}

}  // namespace

void SetPlan::splice(const SetPlan& used) {
  std::set<const Rule*> present;
  for (const Entry& entry : rules) present.insert(entry.rule);
  std::ranges::copy_if(used.rules, std::back_inserter(rules),
                       [&present](const Entry& entry) { return !present.contains(entry.rule); });
}

std::vector<Fault> check_relations(std::span<const Relation> relations) {
  std::vector<Fault> faults;
  for (const auto& [keyword, name, set] : relations) {
    if (keyword == "provides") continue;
    const auto provider = std::ranges::find_if(relations, [&](const Relation& other) {
      return other.keyword == "provides" && other.set != set &&
             (other.name.empty() ? Where(other.set) : other.name) == name;
    });
    if (keyword == "requires" && provider == relations.end()) {
      faults.emplace_back(name,
                          concat("'", set, "' requires '", name, "', which no given set provides"));
    } else if (keyword == "conflicts" && provider != relations.end()) {
      faults.emplace_back(name, concat("'", set, "' conflicts with '", name, "', which '",
                                       provider->set, "' provides"));
    }
  }
  return faults;
}

Placement check_placement(const ast::StageChange& syntax, std::span<const Where> phases) {
  const auto stage = find_stage(syntax.stage);
  if (!stage) {
    throw Fault(syntax.stage, concat("unknown stage '", syntax.stage, "'"),
                "the stages are " + join(kStageNames));
  }
  if (syntax.phase.empty()) return {*stage};
  if (std::ranges::find(phases, syntax.phase) == phases.end()) {
    throw Fault(syntax.phase, concat("unknown phase '", syntax.phase, "'"),
                phases.empty() ? "declare some, as in 'phases early, default, late'"
                               : "the phases are " + join(phases));
  }
  return {*stage, syntax.phase};
}

std::vector<Pass> order_passes(std::span<const SetPlan> sets, std::span<const Where> phases) {
  std::vector<Segment> segments = segments_of(sets, phases);
  drop_behind_predecessors(segments);
  std::vector<Pass> passes;
  for (const std::size_t index : running_order(segments)) {
    const Segment& segment = segments[index];
    for (auto first = segment.rules.begin(); first != segment.rules.end();) {
      const auto last =
          (*first)->once ? first + 1
                         : std::find_if(first + 1, segment.rules.end(),
                                        [](const Rule* r) { return r->once || r->starts_group; });
      passes.emplace_back(segment.set->name, segment.stage, std::vector(first, last));
      first = last;
    }
  }
  return passes;
}

}  // namespace regraft::impl
