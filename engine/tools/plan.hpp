// The predicted course of one step on one rank: a device that runs the nodes in order, and a link
// that carries one collective at a time.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "edit/record.hpp"
#include "rewrite/rule_set.hpp"

namespace regraft::impl {

struct Interval {
  double start = 0, seconds = 0;
  double end() const { return start + seconds; }
};

struct Plan {
  struct Moment {
    Place place;
    /// The device waits for the link, and then works. A collective then goes on the link.
    Interval stall, work, link;
    std::int64_t live_bytes = 0, buffer_bytes = 0;
    /// The index of the graph's call in the step.
    std::size_t call = 0;
  };
  /// The indices are of moments. Without `last`, it stays to the end.
  struct Allocation {
    std::size_t owner = 0, first = 0;
    std::optional<std::size_t> last;
    std::int64_t bytes = 0;
    bool buffer = false;
  };

  std::vector<Moment> moments;
  std::vector<Allocation> allocations;
  /// The index of the moment with the most live bytes.
  std::size_t peak = 0;
  std::int64_t resident_bytes = 0;
  double compute_seconds = 0, link_seconds = 0, exposed_seconds = 0, outside_seconds = 0;
  /// How many there are of each collective operator.
  std::map<std::string, std::size_t> collectives;
  /// How many calls there are, and how many of them the profile has measured.
  std::size_t calls = 0, measured = 0;

  double step_seconds() const { return compute_seconds + exposed_seconds + outside_seconds; }
};

/// Throws an `Error` if a size is not known.
Plan make_plan(Module& module, const RuleSet& rules, const Conditions& conditions);
/// One stage of a pipeline, rewritten for itself.
struct PlannedStage {
  Module* module;
  const RuleSet* rules;
  const Conditions* conditions;
};

/// The stages that the module exchanges messages with.
std::set<std::size_t> other_stages(const Module& module);
/// Each stage waits for the others' messages.
std::vector<Plan> make_plans(std::span<const PlannedStage> stages);
/// Of a step that calls the last graph of each module, beside `resident` bytes.
Plan make_plan(std::span<const std::pair<Module*, Conditions>> calls, const RuleSet& rules,
               std::int64_t resident);

}  // namespace regraft::impl
