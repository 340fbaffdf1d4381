// The regraft command. Its exit status is 0 for success, 1 for bad input and 2 for wrong usage.
#include <CLI/CLI.hpp>
#include <iostream>
#include <span>

#include "cli/commands.hpp"
#include "cli/system.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::cli {
namespace {

constexpr int kBadInput = 1;
constexpr int kWrongUsage = 2;

void add_rule_options(CLI::App& command, RuleArguments& rules) {
  command.add_option("-r,--rules", rules.sets, "A standard set's name, or a rule or dialect file")
      ->type_name("SET")
      ->allow_extra_args(false);
  command.add_option("-D,--define", rules.definitions, "Set an option of the rule sets")
      ->type_name("OPTION=VALUE")
      ->allow_extra_args(false)
      ->check([](const std::string& text) {
        return text.find('=') == std::string::npos ? "write OPTION=VALUE, not " + text : "";
      });
}

int run(std::span<char*> words) {
  if (words.size() > 1) {
    const std::string_view command = words[1];
    if (command == "run" || command == "capture") hand_over_to_python(words.subspan(1));
  }
  CLI::App app("Rewrites graphs with rules that it reads at run time.", "regraft");
  app.set_version_flag("--version", "regraft " REGRAFT_VERSION);
  app.require_subcommand(1);

  RewriteArguments rewriting;
  CLI::App& rewrite = *app.add_subcommand("rewrite", "Apply rule sets to a graph file");
  rewrite.add_option("graph", rewriting.graph, "The graph file, or - for standard input")
      ->required();
  add_rule_options(rewrite, rewriting.rules);
  rewrite.add_option("-o,--output", rewriting.output, "Write the graph to a file")
      ->type_name("FILE");
  rewrite.add_flag("--diff", rewriting.diff, "Print what changed instead of the graph");
  rewrite.add_option("--stats", rewriting.stats, "Write timings and firings as JSON")
      ->type_name("FILE");
  rewrite.footer("Example: regraft rewrite step.graph -r zero3 -D world=4 --diff");
  rewrite.callback([&rewriting] { rewrite_command(rewriting); });

  CheckArguments checking;
  CLI::App& check =
      *app.add_subcommand("check", "Check rule sets and graphs; print the rules' order");
  check.add_option("inputs", checking.inputs, "Rule sets, dialect files and .graph files");
  add_rule_options(check, checking.rules);
  check.footer("Example: regraft check zero3 my.rules step.graph");
  int status = 0;
  check.callback([&checking, &status] {
    if (checking.inputs.empty() && checking.rules.sets.empty())
      throw CLI::RequiredError("A set or a graph");
    if (!check_command(checking)) status = kBadInput;
  });

  // Listed for the help. They were handed over above.
  app.add_subcommand("run", "Execute a graph file on the runtime (needs PyTorch)");
  app.add_subcommand("capture", "Write a model's training step as a graph file (needs PyTorch)");

  try {
    app.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  return status;
}

}  // namespace
}  // namespace regraft::cli

int main(int count, char** words) {
  try {
    return regraft::cli::run({words, static_cast<std::size_t>(count)});
  } catch (const regraft::Error& error) {
    std::cerr << error.what() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "regraft: error: " << error.what() << '\n';
  }
  return regraft::cli::kBadInput;
}
