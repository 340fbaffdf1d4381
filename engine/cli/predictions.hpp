// Rewrites a graph for each stage that it has, and plans their step together.
#pragma once

#include <deque>
#include <vector>

#include "cli/job.hpp"
#include "tools/plan.hpp"

namespace regraft::impl::cli {

struct Prediction {
  /// A stage that is planned `alone` has its right memory, and never waits for the others.
  Prediction(const JobArguments& arguments, Sources& sources, Where text, Progress& progress,
             bool alone = false);

  /// The plans point into these. The first is the stage that the arguments name.
  std::deque<Job> jobs;
  /// By stage.
  std::vector<Plan> plans;
  /// That first job's.
  std::size_t stage = 0;
};

}  // namespace regraft::impl::cli
