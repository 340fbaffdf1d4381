// Graphs, with the analyses that stay current while they are rewritten.
#pragma once

#include <deque>

#include "analysis/storage.hpp"
#include "analysis/stride_reach.hpp"
#include "analysis/twins.hpp"
#include "ir/module.hpp"
#include "rewrite/allowance.hpp"
#include "rewrite/forecast.hpp"
#include "rewrite/typing.hpp"

namespace regraft::impl {

struct Workspace {
  Workspace(Graph& edited, const Module& file, const Formulas& formulas, const TypeOracle& oracle,
            Forecast& step)
      : graph(edited),
        module(file),
        forecast(step),
        typing(scene(), formulas.by_operator, oracle) {}

  /// What rules see. With `observations`, it collects what the rule has looked at.
  Scene scene(Observations* observations = nullptr) {
    return {.graph = graph,
            .dialects = *module.dialects,
            .module = &module,
            .storage = &storage,
            .twins = &twins,
            .usage = &usage,
            .forecast = &forecast,
            .strides = [this](ValueId value) { return typing.strides(value); },
            .axes = [this](NodeId node) { return typing.axes(node); },
            .observations = observations,
            .allowance = &allowance};
  }

  Graph& graph;
  const Module& module;
  Forecast& forecast;
  Allowance allowance{graph};
  Storage storage{graph};
  StrideReach stride_reach{graph};
  Twins twins{graph};
  Usage usage{graph, storage, forecast.costing()};
  Typing typing;
};

/// One for each graph of a module, in its order. The arguments must outlive them.
struct Workspaces {
  Workspaces(Module& module, const Formulas& formulas, const TypeOracle& oracle,
             const Conditions& conditions);

  Workspace& of(const Graph& graph);

  Forecast forecast;
  std::deque<Workspace> all;
};

}  // namespace regraft::impl
