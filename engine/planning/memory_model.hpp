// The memory of a whole step, from that of its graphs.
//
// The graphs of a step run forward in their order and then backward in reverse. While one runs, the
// earlier ones hold what they saved, and in backward the later ones have left their gradients.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "analysis/usage.hpp"
#include "planning/cost_model.hpp"

namespace regraft::impl {

/// What one call of a graph means for the rest of its step.
struct Footprint {
  struct Bytes {
    /// The peak of each direction, and what is live when each ends.
    std::int64_t forward = 0, backward = 0, carried = 0, left = 0;
  };

  /// With and without the communication buffers.
  Bytes all, rest;
  /// The inputs and outputs of forward, the inputs of backward, the gradients of the inputs, and
  /// the parameters.
  std::int64_t inputs = 0, outputs = 0, tangents = 0, passed_back = 0, weights = 0;
  /// What it keeps from step to step, and what its waits deliver.
  std::int64_t persistent = 0, delivered = 0;
  double seconds = 0;
};

/// Nothing if a size is not known.
std::optional<Footprint> footprint(Usage& usage, Prices& prices);

/// The calls of one step, with the bytes that are taken all the time.
class StepMemory {
 public:
  StepMemory(std::vector<Footprint> calls, std::int64_t resident)
      : calls_(std::move(calls)), resident_(resident) {}

  /// What is live beside one call's own storage while it runs in one direction.
  std::int64_t beside(std::size_t call, bool backward) const;
  std::int64_t peak() const;
  std::int64_t resident() const { return resident_; }
  GlobalMemoryStats global_stats() const;

 private:
  /// Calls `visit(call, backward, beside)` in the order of the step.
  void walk(const auto& visit) const;

  std::vector<Footprint> calls_;
  std::int64_t resident_;
};

/// Answers for a module that is being rewritten.
class StepMemoryModel {
 public:
  StepMemoryModel(const Formulas& formulas, const Module& module, const Conditions& conditions)
      : cost_model_(formulas, module, conditions), conditions_(conditions) {}

  CostModel& cost_model() { return cost_model_; }
  bool whole_step() const { return conditions_.whole_step; }
  double effort() const { return conditions_.effort.value_or(0); }
  /// Adds the next graph of the step. Nested graphs are no part of it.
  void add(Usage& usage) { graphs_.push_back(&usage); }
  std::span<Usage* const> graphs() const { return graphs_; }

  /// As of the last `forget`. Nothing if a size is not known.
  const std::optional<StepMemory>& step();
  /// When rewriting turns to another graph, or a parameter changes.
  void forget() { step_.reset(); }
  /// The highest live bytes of the whole step.
  std::optional<std::int64_t> peak();
  /// The highest live bytes of the step from `first` to `last` of one graph.
  std::optional<std::int64_t> peak(Usage& usage, NodeId first, NodeId last);
  /// It is settled by the first question, so that all rules plan with the same one. A step that
  /// takes any effort to fit has nothing to spend, and so has none.
  const std::optional<GlobalMemoryStats>& global_stats();
  /// The graph's part of the memory that the graphs of the step share.
  std::optional<double> share(const Usage& usage);
  /// What the parameters take all the time.
  std::optional<std::int64_t> resident();

 private:
  CostModel cost_model_;
  const Conditions& conditions_;
  std::vector<Usage*> graphs_;

  std::optional<std::optional<StepMemory>> step_;
  std::optional<std::optional<GlobalMemoryStats>> global_stats_;
  boost::unordered_flat_map<const Usage*, std::int64_t> weights_;
};

}  // namespace regraft::impl
