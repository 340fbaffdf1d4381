#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "cli/job.hpp"
#include "cli/system.hpp"
#include "ir/text.hpp"
#include "syntax/diff.hpp"
#include "syntax/graph_printer.hpp"
#include "tools/case_file.hpp"

namespace regraft::impl::cli {
namespace {

/// Numbers the firings, and with `--steps` prints the diff of each as it happens.
class Narrator {
 public:
  Narrator(const Job& job, bool steps, Progress& progress)
      : job_(job), progress_(progress), steps_(steps), text_(steps ? print(job.module) : "") {}

  void tell(const Record& record) {
    last_ = record;
    ++count_;
    if (steps_) {
      const std::string before = std::exchange(text_, print(job_.module));
      const std::string diff =
          unified_diff(before, text_, concat("before ", count_), concat("after ", count_));
      progress_.clear();
      print_out(concat(painted(headline(), Colour::yellow), "\n", painted_diff(diff)));
    }
    progress_.tick(counted(count_, "firing"));
  }

  /// Where `--max-firings` left off.
  std::string ending() const {
    if (count_ < job_.settings.max_firings)
      return concat("rewriting ended after ", counted(count_, "firing"));
    return count_ == 0 ? "stopped before the first firing" : "stopped after " + headline();
  }

 private:
  std::string headline() const {
    return concat("firing ", count_, ": rule '", last_.rule->name, "' (",
                  job_.rules->sources.location(last_.rule->where), ") at ", last_.root_name);
  }

  const Job& job_;
  Progress& progress_;
  bool steps_;
  std::string text_;
  std::size_t count_ = 0;
  Record last_{};
};

}  // namespace

void rewrite_command(const RewriteArguments& arguments) {
  std::error_code absent;
  if (arguments.job.max_firings &&
      std::filesystem::equivalent(arguments.job.graph, arguments.output, absent)) {
    throw Error(Diagnostic{.message = "with --max-firings the output cannot replace the input",
                           .hint = "a graph that is stopped in the middle may not read back"});
  }
  const bool writes_model = is_model(arguments.output);
  if (writes_model && !is_model(arguments.job.graph)) {
    throw Error(
        Diagnostic{.message = "only a model can be written as one, as a graph file has no weights",
                   .file = arguments.output});
  }
  Progress progress;
  Job job(arguments.job, progress);
  Narrator narrator(job, arguments.steps, progress);
  if (arguments.steps || arguments.job.max_firings)
    job.settings.on_firing = [&narrator](const Record& record) { narrator.tell(record); };
  const std::string before = arguments.diff ? print(job.module) : "";

  nlohmann::ordered_json stats{{"parse_seconds", job.parse_seconds}};
  StepTimer clock;
  const Report report = rewrite(job.module, *job.rules, job.settings);
  stats["rewrite_seconds"] = clock.lap();
  std::string after = print(job.module);
  stats["print_seconds"] = clock.lap();
  stats["fired"] = report.fired;
  progress.clear();
  for (const auto* notes : {&report.skipped, &report.refusals}) {
    for (const Diagnostic& note : *notes) std::cerr << render(note) << '\n';
  }
  if (arguments.job.max_firings)
    std::cerr << render({.message = narrator.ending(), .severity = Severity::note}) << '\n';

  // All files are written before any is put in place, so that a failure leaves them as they were.
  std::vector<Output> outputs;
  if (!arguments.stats.empty()) outputs.emplace_back(arguments.stats, stats.dump(2) + "\n");
  if (arguments.diff) {
    const std::string& name = arguments.job.graph;
    outputs.emplace_back("-",
                         painted_diff(unified_diff(before, after, name, name + " (rewritten)")));
  }
  if (writes_model) {
    job.host->write_model(arguments.output, after);
  } else if (arguments.output != "-" || !(arguments.diff || arguments.steps)) {
    outputs.emplace_back(arguments.output, std::move(after));
  }
  for (Output& output : outputs) output.publish();
}

}  // namespace regraft::impl::cli
