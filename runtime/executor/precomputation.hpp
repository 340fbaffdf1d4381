// Takes the calls that rules have tagged `precomputed` out of a graph.
//
// A replacement inherits tags, so the tag alone proves nothing. It counts on a pure call of forward
// whose operands are parameters, `frozen` inputs, constants or such calls, if nothing writes those
// or its results, and no result leaves the graph.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "executor/recipe.hpp"
#include "ir/module.hpp"

namespace regraft::impl::runtime {

/// Tagged calls that hang together.
struct PrecomputedPart {
  std::shared_ptr<Recipe> recipe;
  /// The positions of its weights among the inputs of forward.
  std::vector<std::size_t> weights;
  /// The names of the values that it gives: those that the remaining calls read.
  std::vector<std::string> results;
};

bool has_precomputed(const Graph& graph);

/// Forward then takes the parts' results, in order, after its own inputs.
std::vector<PrecomputedPart> extract_precomputed(const Module& module, Graph& graph);

}  // namespace regraft::impl::runtime
