// Graphs, with the analyses that stay current while they are rewritten.
#pragma once

#include <deque>

#include "analysis/alias_analysis.hpp"
#include "analysis/stride_reach.hpp"
#include "analysis/value_numbering.hpp"
#include "edit/elements.hpp"
#include "edit/typing.hpp"
#include "eval/work_limit.hpp"
#include "ir/module.hpp"
#include "planning/memory_model.hpp"

namespace regraft::impl {

/// What the graph around a nested one knows of a value that it hands in.
struct Captured {
  Term type, elements;
  Tags tags;
};

struct Workspace {
  Workspace(Graph& edited, Module& file, const Formulas& formulas, const Oracle& oracle,
            StepMemoryModel& step)
      : graph(edited),
        module(file),
        memory_model(step),
        typing(context(), formulas.by_operator, oracle),
        elements(context(), formulas.by_operator, oracle) {}

  /// What rules see. With `observations`, it collects what the rule has looked at.
  EvalContext context(Observations* observations = nullptr) {
    return {.graph = graph,
            .dialects = *module.dialects,
            .module = &module,
            .aliasing = &aliasing,
            .value_numbering = &value_numbering,
            .usage = &usage,
            .memory_model = &memory_model,
            .cost_model = &memory_model.cost_model(),
            .strides = [this](ValueId value) { return typing.strides(value); },
            .axes = [this](NodeId node) { return typing.axes(node); },
            .elements =
                [this](ValueId value) {
                  return captured.contains(value) ? captured[value].elements : elements.of(value);
                },
            .inferred_type =
                [this](ValueId value) {
                  return captured.contains(value) ? captured[value].type
                                                  : typing.inferred_type(value);
                },
            .outer_tags =
                [this](ValueId value) {
                  return captured.contains(value) ? captured[value].tags : Tags();
                },
            .observations = observations,
            .work_limit = &work_limit};
  }

  Graph& graph;
  Module& module;
  StepMemoryModel& memory_model;
  WorkLimit work_limit{graph};
  AliasAnalysis aliasing{graph};
  StrideReach stride_reach{graph};
  ValueNumbering value_numbering{graph};
  Usage usage{graph, aliasing, memory_model.cost_model()};
  Typing typing;
  Elements elements;
  /// By input.
  boost::unordered_flat_map<ValueId, Captured> captured;
};

/// One for each graph of a module, in its order. The arguments must outlive them.
struct Workspaces {
  Workspaces(Module& module, const Formulas& formulas, const Oracle& oracle,
             const Conditions& conditions);

  Workspace& of(const Graph& graph);
  /// Adds one at the end for each graph that rules have nested since.
  void add_new_graphs();

  StepMemoryModel memory_model;
  std::deque<Workspace> all;

 private:
  Module& module_;
  const Formulas& formulas_;
  const Oracle& oracle_;
};

}  // namespace regraft::impl
