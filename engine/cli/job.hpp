// From a command's arguments to loaded rules and a graph.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "rewrite/rewrite.hpp"

namespace regraft::impl::cli {

/// "-" is standard input.
Where read_input(Sources& sources, const std::string& path);

/// Rules may name operators that only the graphs declare. Prints the warnings.
std::shared_ptr<const RuleSet> load(const RuleArguments& arguments, const Sources& sources,
                                    std::span<const Where> graphs);

struct Job {
  Job(const JobArguments& arguments, Progress& progress);

  std::shared_ptr<const RuleSet> rules;
  Module module;
  RewriteSettings settings;
  double parse_seconds = 0;
};

}  // namespace regraft::impl::cli
