#include <iostream>

#include "cli/commands.hpp"
#include "cli/job.hpp"
#include "cli/system.hpp"
#include "ir/text.hpp"
#include "proof/prove.hpp"

namespace regraft::impl::cli {

bool prove_command(const JobArguments& arguments) {
  Progress progress;
  Sources sources;
  const Where text = read_input(sources, arguments.graph);
  proof::Verdict verdict = proof::prove([&](const std::map<std::string, std::string>& options) {
    JobArguments given = arguments;
    for (const auto& [name, value] : options)
      given.rules.definitions.push_back(concat(name, "=", value));
    Job job(given, sources, text, progress);
    return proof::Unwritten{std::move(job.module), std::move(job.rules), std::move(job.settings)};
  });
  progress.clear();
  for (const Diagnostic& doubt : verdict.doubts) std::cerr << render(doubt) << '\n';
  print_out(std::move(verdict.summary));
  return verdict.doubts.empty();
}

}  // namespace regraft::impl::cli
