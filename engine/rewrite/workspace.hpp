// One graph, with the analyses that stay current while it is rewritten.
#pragma once

#include <span>
#include <vector>

#include "analysis/storage.hpp"
#include "analysis/stride_reach.hpp"
#include "analysis/twins.hpp"
#include "ir/module.hpp"
#include "rewrite/typing.hpp"

namespace regraft {

struct Workspace {
  Workspace(Graph& edited, const Module& file, std::span<const TypeRule> type_rules,
            const TypeOracle& oracle)
      : graph(edited), module(file), typing(scene(), type_rules, oracle) {}

  /// What rules see. With `observations`, it collects what the rule has looked at.
  Scene scene(Observations* observations = nullptr) {
    return {graph,       *module.dialects, &module,
            &storage,    &twins,           [this](ValueId value) { return typing.strides(value); },
            observations};
  }

  Graph& graph;
  const Module& module;
  Storage storage{graph};
  StrideReach stride_reach{graph};
  Twins twins{graph};
  Typing typing;
};

}  // namespace regraft
