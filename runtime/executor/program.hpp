// The executor: a graph, prepared once, that runs on LibTorch without the graph or Python.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/comm_context.hpp"
#include "executor/routine.hpp"
#include "ir/module.hpp"
#include "streams/stream_program.hpp"

namespace regraft::impl::runtime {

struct ProgramOptions {
  /// Checks every result against its declared type, not only the inputs.
  bool check_results = false;
  /// Stands for the graph's GPUs, or for the CPU in a graph that has none.
  std::optional<c10::Device> device = {};
  /// For tests: changes each stream program after it has been checked.
  std::function<void(StreamProgram&)> tamper = {};
  /// By place in the graph's order, the nodes that may lie in regions. If empty, there are none.
  std::vector<bool> compilable = {};
};

/// Immutable, so several threads and several steps in flight can share one.
class Program {
 public:
  using Values = std::vector<c10::IValue>;

  /// Resolves every operator. Throws an `Error` if one has no kernel.
  Program(const Module& module, const Graph& graph, const ProgramOptions& options = {});

  /// Takes the parameters and the inputs of forward in the graph's order. Gives the outputs, and
  /// then the values that backward needs.
  Values forward(Values inputs, CommContext& comm, const RunOptions& options = {}) const;

  /// Takes those saved values and then the inputs of backward. Gives the gradients in the order of
  /// the `grad` lines. Pass the only reference to a value, and it is freed at its last use.
  Values backward(Values inputs, CommContext& comm, const RunOptions& options = {}) const;

  /// Runs only the collectives of forward or of backward, on zeros, for ranks that wait in them.
  /// Their operands must have fixed sizes.
  void stand_in(bool backward, CommContext& comm) const;

  /// The names of the saved values.
  const std::vector<std::string>& saved() const { return saved_; }

  /// Their names, in order: "forward", "backward" if there is one, and those that the graph starts.
  const std::vector<std::string>& sections() const { return sections_; }

  const Routine& routine(bool backward) const { return backward ? *backward_ : *forward_; }
  const std::vector<RegionOutline>& regions(bool backward) const {
    return routine(backward).outlines;
  }

 private:
  std::shared_ptr<const Routine> forward_, backward_;
  std::vector<std::string> saved_, sections_;
};

}  // namespace regraft::impl::runtime
