// Plans the memory of a step whose graphs are in modules of their own, as a live model's are.
//
// It decides nothing itself. The dialects say what a parameter takes, the rules that ask
// `whole_step()` say whether a peak will do, and the rules' offers say what can be saved.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rewrite/rewrite.hpp"

namespace regraft::impl {

/// One run of a graph in the step.
struct StepCall {
  /// As it was traced. Its last graph is the one that runs.
  const Module* module;
  Oracle oracle;
  Conditions conditions;
};

/// Of the module's last graph. Nothing if a size is not known.
std::optional<Footprint> footprint(Module& module, const RuleSet& rules,
                                   const Conditions& conditions);

class StepPlanner {
 public:
  /// Both modules hold the parameters alone: whole for the layout rules, and as this rank has them.
  StepPlanner(std::shared_ptr<const RuleSet> rules, Module whole, Module own)
      : rules_(std::move(rules)), whole_(std::move(whole)), own_(std::move(own)) {}

  /// Of graphs that were rewritten with that effort. `held` is what else lives through the step.
  StepMemory memory(double effort, std::vector<Footprint> calls, std::int64_t held);
  /// The error that the rules have for a step of that peak, if they have one.
  std::optional<std::string> objection(double effort, std::int64_t peak) const;
  /// The least from `lowest` up at which they have none, or else 1.
  double least_effort(double lowest, std::span<const StepCall> calls, std::int64_t held) const;

 private:
  Module lay_out(double effort, const std::function<void(double)>& on_offer) const;
  std::int64_t resident(const Module& layout) const;

  std::shared_ptr<const RuleSet> rules_;
  Module whole_, own_;
  /// With the effort that it was last asked for.
  std::optional<std::pair<double, std::int64_t>> resident_;
};

}  // namespace regraft::impl
