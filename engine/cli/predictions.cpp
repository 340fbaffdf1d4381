#include "cli/predictions.hpp"

#include <algorithm>

#include "ir/text.hpp"

namespace regraft::impl::cli {

Prediction::Prediction(const JobArguments& arguments, Sources& sources, Where text,
                       Progress& progress, bool alone) {
  const auto add = [&](const JobArguments& given) {
    Job& job = jobs.emplace_back(given, sources, text, progress);
    rewrite(job.module, *job.rules, job.settings);
    return &job;
  };
  Job& first = *add(arguments);
  if (alone || other_stages(first.module).empty()) {
    plans.push_back(make_plan(first.module, *first.rules, first.settings.conditions));
    return;
  }
  stage = static_cast<std::size_t>(first.rules->options.at("stage").as<std::int64_t>());
  std::size_t last = stage;
  std::vector<PlannedStage> stages;
  for (std::size_t number = 0; number <= last; ++number) {
    JobArguments given = arguments;
    given.rules.definitions.push_back(concat("stage=", number));
    Job& job = number == stage ? first : *add(given);
    for (const std::size_t other : other_stages(job.module)) last = std::max(last, other);
    stages.push_back({&job.module, job.rules.get(), &job.settings.conditions});
  }
  plans = make_plans(stages);
}

}  // namespace regraft::impl::cli
