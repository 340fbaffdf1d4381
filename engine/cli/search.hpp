// Looks for the meshes and sets under which a step is predicted to be fastest.
//
// rules/lib/search.rules lists the candidates. Each is rewritten and planned as `plan` would. A
// deep model is planned at two small depths instead, as its time and memory are linear in its
// blocks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/commands.hpp"
#include "cli/terminal.hpp"

namespace regraft::impl::cli {

struct Candidate {
  /// Those of one family do the same work on a batch, and differ in how they spread it.
  std::string family;
  /// How many batches the ranks take in one step.
  std::int64_t batches = 1;
  std::int64_t stages = 1, micro_batches = 1;
  /// How many times its weights a stage holds at least, with gradients and state.
  double copies = 0;
  RuleArguments rules;

  double step_seconds = 0, compute_seconds = 0;
  /// Of the rank that needs most.
  double peak_bytes = 0, resident_bytes = 0;

  double pace() const { return static_cast<double>(batches) / step_seconds; }
};

struct Findings {
  /// The best of those that fit, from the fastest.
  std::vector<Candidate> best;
  std::size_t planned = 0, too_large = 0, refused = 0;
  /// Those that cannot fit or be among the best, and those that it had no time for.
  std::size_t ruled_out = 0, untried = 0;
  bool extrapolated = false;
};

/// Throws an `Error` if none fits.
Findings search(const PlanArguments& arguments, Progress& progress);

}  // namespace regraft::impl::cli
