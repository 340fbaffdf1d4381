// The subcommands that the engine carries out itself. They throw an `Error` for bad input, and
// those that give a truth value give false for a check that failed.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace regraft::impl::cli {

struct RuleArguments {
  std::vector<std::string> sets;
  /// Each is OPTION=VALUE.
  std::vector<std::string> definitions;
};

/// A graph, and how to rewrite it.
struct JobArguments {
  std::string graph;
  RuleArguments rules;
  std::vector<std::string> disabled;
  std::optional<std::size_t> max_firings;
  /// Each is SYMBOL=N.
  std::vector<std::string> sizes;
  std::string profile;
};

struct RewriteArguments {
  JobArguments job;
  std::string output = "-";
  std::string stats;
  bool diff = false, steps = false;
};

struct CheckArguments {
  /// Rule sets and graph files, told apart by their extension.
  std::vector<std::string> inputs;
  RuleArguments rules;
  bool json = false;
};

struct ExplainArguments {
  JobArguments job;
  std::string rule, value;
};

struct ViewArguments {
  JobArguments job;
  std::string output;
};

struct PlanArguments {
  JobArguments job;
  std::string json, trace;
  bool search = false;
  std::size_t node = 8;
};

struct TestArguments {
  std::vector<std::string> paths{"."};
  std::string filter, junit;
  bool update = false, coverage = false;
};

struct FormatArguments {
  std::vector<std::string> paths{"."};
  bool check = false;
};

void rewrite_command(const RewriteArguments& arguments);
bool check_command(const CheckArguments& arguments);
void explain_command(const ExplainArguments& arguments);
void view_command(const ViewArguments& arguments);
void plan_command(const PlanArguments& arguments);
bool prove_command(const JobArguments& arguments);
void search_command(const PlanArguments& arguments);
bool test_command(const TestArguments& arguments);
bool format_command(const FormatArguments& arguments);
/// The graph may be empty.
[[noreturn]] void lsp_command(const JobArguments& arguments);

}  // namespace regraft::impl::cli
