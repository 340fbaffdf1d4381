// From a command's arguments to loaded rules and a graph.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "cli/commands.hpp"
#include "cli/host.hpp"
#include "cli/terminal.hpp"
#include "rewrite/rewrite.hpp"

namespace regraft::impl::cli {

/// "-" is standard input, and a model gives the text of its graph.
Where read_input(Sources& sources, const std::string& path);

/// Rules may name operators that only the graphs declare. Prints the warnings.
std::shared_ptr<const RuleSet> load(const RuleArguments& arguments, const Sources& sources,
                                    std::span<const Where> graphs);

struct Job {
  Job(const JobArguments& arguments, Progress& progress);
  /// For a graph that has been read, so that several jobs can take one standard input.
  Job(const JobArguments& arguments, Sources& sources, Where text, Progress& progress,
      std::shared_ptr<Host> reader = std::make_shared<Host>());

  std::shared_ptr<Host> host;
  std::shared_ptr<const RuleSet> rules;
  Module module;
  RewriteSettings settings;
  double parse_seconds = 0;
};

}  // namespace regraft::impl::cli
