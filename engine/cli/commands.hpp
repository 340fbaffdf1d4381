// The subcommands that the engine carries out itself. They throw an `Error` for bad input.
#pragma once

#include <string>
#include <vector>

namespace regraft::cli {

struct RuleArguments {
  std::vector<std::string> sets;
  /// Each is OPTION=VALUE.
  std::vector<std::string> definitions;
};

struct RewriteArguments {
  std::string graph;
  RuleArguments rules;
  std::string output = "-";
  std::string stats;
  bool diff = false;
};

struct CheckArguments {
  /// Rule sets and graph files, told apart by their extension.
  std::vector<std::string> inputs;
  RuleArguments rules;
};

void rewrite_command(const RewriteArguments& arguments);
/// Gives false if there were warnings.
bool check_command(const CheckArguments& arguments);

}  // namespace regraft::cli
