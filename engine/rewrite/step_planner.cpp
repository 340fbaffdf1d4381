#include "rewrite/step_planner.hpp"

#include "rewrite/effort.hpp"
#include "rewrite/layout.hpp"

namespace regraft::impl {

std::optional<Footprint> footprint(Module& module, const RuleSet& rules,
                                   const Conditions& conditions) {
  const Oracle no_oracle;
  Workspaces workspaces(module, rules.formulas, no_oracle, conditions);
  return footprint(workspaces.all.back().usage, workspaces.memory_model.cost_model());
}

StepMemory StepPlanner::memory(double effort, std::vector<Footprint> calls, std::int64_t held) {
  if (!resident_ || resident_->first != effort) resident_ = {effort, resident(lay_out(effort, {}))};
  return {std::move(calls), resident_->second + held};
}

std::optional<std::string> StepPlanner::objection(double effort, std::int64_t peak) const {
  Module step{own_.dialects};
  Graph& graph = step.graphs.emplace_back(Graph::Header{.name = "step", .stage = Stage::step});
  graph.insert(step.dialects->structural(Role::output), List{Term(List())}, {}, {});
  try {
    rewrite(step, *rules_,
            {.conditions = {.effort = effort, .peak = peak},
             .disabled = [](const Rule& rule) { return !rule.asks.whole_step; }});
  } catch (const RuleError& error) {
    return error.diagnostics().front().message;
  }
  return std::nullopt;
}

double StepPlanner::least_effort(double lowest, std::span<const StepCall> calls,
                                 std::int64_t held) const {
  return impl::least_effort(*rules_, lowest, [&](double effort, const OfferListener& on_offer) {
    try {
      const Module layout = lay_out(effort, on_offer);
      std::vector<Footprint> footprints;
      for (const StepCall& call : calls) {
        RewriteSettings settings{&layout.graphs.front(), call.oracle, call.conditions};
        settings.conditions.effort = effort;
        settings.on_offer = on_offer;
        Module copy = call.module->copy();
        rewrite(copy, *rules_, settings);
        footprints.push_back(footprint(copy, *rules_, call.conditions).value_or(Footprint()));
      }
      return !objection(effort, StepMemory(footprints, resident(layout) + held).peak());
    } catch (const RuleError&) {
      return false;
    }
  });
}

Module StepPlanner::lay_out(double effort, const OfferListener& on_offer) const {
  Module layout = whole_.copy();
  rewrite(layout, *rules_,
          {.conditions = {.whole_step = false, .effort = effort}, .on_offer = on_offer});
  return layout;
}

std::int64_t StepPlanner::resident(const Module& layout) const {
  Module own = own_.copy();
  const Layout tags(own);
  for (const NodeId node : layout.graphs[0].nodes()) tags.publish(layout.graphs[0], node);
  const Oracle no_oracle;
  const Conditions conditions;
  Workspaces workspaces(own, rules_->formulas, no_oracle, conditions);
  return workspaces.memory_model.resident().value_or(0);
}

}  // namespace regraft::impl
