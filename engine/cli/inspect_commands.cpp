// `explain`, `view` and `plan`, which rewrite a graph only to tell what happened to it.
#include "cli/commands.hpp"
#include "cli/job.hpp"
#include "cli/predictions.hpp"
#include "cli/system.hpp"
#include "tools/dot.hpp"
#include "tools/explain.hpp"
#include "tools/page.hpp"
#include "tools/plan_formats.hpp"

namespace regraft::impl::cli {

void explain_command(const ExplainArguments& arguments) {
  Progress progress;
  Job job(arguments.job, progress);
  const std::string value = arguments.value.substr(arguments.value.starts_with('%') ? 1 : 0);
  std::string answer = explain(job.module, *job.rules, {arguments.rule, value}, job.settings);
  progress.clear();
  print_out(std::move(answer));
}

void view_command(const ViewArguments& arguments) {
  Progress progress;
  Job job(arguments.job, progress);
  std::string text;
  if (arguments.output.ends_with(".html")) {
    const std::string title = std::filesystem::path(arguments.job.graph).filename();
    text = rewrite_to_page(job.module, *job.rules, title, job.settings);
  } else {
    History history;
    job.settings.on_firing = [&history](const Record& record) { history.add(record); };
    rewrite(job.module, *job.rules, job.settings);
    text = to_dot(job.module, history);
  }
  progress.clear();
  write_file(arguments.output, std::move(text));
}

void plan_command(const PlanArguments& arguments) {
  Progress progress;
  Sources sources;
  const Prediction made(arguments.job, sources, read_input(sources, arguments.job.graph), progress);
  const Plan& plan = made.plans[made.stage];
  progress.clear();
  std::vector<Output> outputs;
  if (!arguments.json.empty()) outputs.emplace_back(arguments.json, to_json(plan));
  if (!arguments.trace.empty()) outputs.emplace_back(arguments.trace, to_trace(plan));
  if (arguments.json != "-" && arguments.trace != "-") outputs.emplace_back("-", to_table(plan));
  for (Output& output : outputs) output.publish();
}

}  // namespace regraft::impl::cli
