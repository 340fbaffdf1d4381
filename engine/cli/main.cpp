// The regraft command. Its exit status is 0 for success, 1 for bad input and 2 for wrong usage.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <iostream>
#include <span>

#include "cli/commands.hpp"
#include "cli/system.hpp"
#include "ir/text.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::cli {
namespace {

constexpr int kBadInput = 1;
constexpr int kWrongUsage = 2;

constexpr std::array kPythonCommands{
    std::pair("verify", "Find wrong rules by running them (needs PyTorch or onnxruntime)"),
    std::pair("run", "Execute a graph file on the runtime (needs PyTorch)"),
    std::pair("capture", "Write a model's training step as a graph file (needs PyTorch)"),
    std::pair("draft", "Write a rule from two Python functions (needs PyTorch)"),
    std::pair("ops", "Write the declarations of a module's operators (needs PyTorch)"),
};

/// An option that takes one value each time that it is given.
CLI::Option* add_repeatable(CLI::App& command, const std::string& flags,
                            const std::string& value_name, std::vector<std::string>& values,
                            const std::string& help) {
  return command.add_option(flags, values, help)
      ->type_name(value_name)
      ->expected(1)
      ->take_all()
      ->allow_extra_args(false);
}

void add_rule_options(CLI::App& command, RuleArguments& rules) {
  add_repeatable(command, "-r,--rules", "SET", rules.sets,
                 "A standard set's name, or a rule or dialect file");
  add_repeatable(command, "-D,--define", "OPTION=VALUE", rules.definitions,
                 "Set an option of the rule sets")
      ->check([](const std::string& text) {
        return text.find('=') == std::string::npos ? "write OPTION=VALUE, not " + text : "";
      });
}

void add_sizes(CLI::App& command, std::vector<std::string>& sizes) {
  add_repeatable(command, "--size", "SYMBOL=N", sizes,
                 "The number that memory and time are reckoned with")
      ->check([](const std::string& text) {
        constexpr std::size_t kMostDigits = 18;
        const std::size_t digits = text.size() - 1 - text.find('=');
        const bool fine = text.find('=') != std::string::npos &&
                          text.find_last_not_of("0123456789") == text.find('=') && digits > 0 &&
                          digits <= kMostDigits;
        return fine ? "" : "write a symbol and a whole number, as in s0=512, not " + text;
      });
}

void add_job_options(CLI::App& command, JobArguments& job) {
  command.add_option("graph", job.graph, "The graph file, or - for standard input")->required();
  add_rule_options(command, job.rules);
  add_sizes(command, job.sizes);
  command
      .add_option("--profile", job.profile,
                  "Take the hardware and the operators' times from a profile")
      ->type_name("FILE");
  add_repeatable(command, "--disable", "RULE", job.disabled, "Leave a rule out");
  command.add_option("--max-firings", job.max_firings, "Stop after so many firings")
      ->type_name("N")
      ->check([](const std::string& text) {
        return text.find_first_not_of("0123456789") == std::string::npos
                   ? ""
                   : "write a whole number, not " + text;
      });
}

/// A slip of tab completion must not cost a file that was written by hand.
std::string refuse_sources(const std::string& path) {
  const bool source =
      path.ends_with(".rules") || path.ends_with(".ops") || path.ends_with(".cases");
  return source ? "this is no place for output: " + path : "";
}

/// Declares the subcommands, and runs the one that is given.
class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "regraft " REGRAFT_VERSION);
    app_.require_subcommand(1);
    app_.footer("Example: regraft rewrite --help");
    add_rewrite();
    add_check();
    add_format();
    add_test();
    add_explain();
    add_view();
    add_plan();
    add_prove();
    add_lsp();
    for (const auto& [name, summary] : kPythonCommands) app_.add_subcommand(name, summary);
  }

  int run(std::span<char*> words) try {
    if (words.size() > 1 && words[1][0] != '-' && !knows(words[1])) return kWrongUsage;
    app_.parse(static_cast<int>(words.size()), words.data());
    return passed_ ? 0 : kBadInput;
  } catch (const CLI::ParseError& error) {
    return app_.exit(error) == 0 ? 0 : kWrongUsage;
  }

 private:
  /// Whether there is such a command. If not, it says so.
  bool knows(const std::string& name) {
    std::vector<std::string> names;
    for (const CLI::App* command : app_.get_subcommands({})) names.push_back(command->get_name());
    if (std::ranges::count(names, name) > 0) return true;
    std::string hint = suggest(name, names);
    if (name == "format") hint = "did you mean 'fmt'?";
    if (name == "help" || name == "version") hint = concat("did you mean '--", name, "'?");
    std::cerr << render({.message = concat("unknown command '", printable(name), "'"),
                         .hint = hint.empty() ? "the commands are " + join(names) : hint})
              << '\n';
    return false;
  }

  CLI::App& add(const std::string& name, const std::string& summary, const std::string& example) {
    return *app_.add_subcommand(name, summary)->footer("Example: regraft " + name + " " + example);
  }

  void add_rewrite() {
    CLI::App& command =
        add("rewrite", "Apply rule sets to a graph file", "step.graph -r zero3 -D world=4 --diff");
    add_job_options(command, rewrite_.job);
    command.add_option("-o,--output", rewrite_.output, "Write the graph to a file")
        ->type_name("FILE")
        ->check(refuse_sources);
    auto* diff =
        command.add_flag("--diff", rewrite_.diff, "Print what changed instead of the graph");
    command.add_flag("--steps", rewrite_.steps, "Print one diff for each firing instead")
        ->excludes(diff);
    command.add_option("--stats", rewrite_.stats, "Write timings and firings as JSON")
        ->type_name("FILE")
        ->check(refuse_sources);
    command.callback([this] { rewrite_command(rewrite_); });
  }

  void add_check() {
    CLI::App& command = add("check", "Check rule sets and graphs; print the rules' order",
                            "zero3 my.rules step.graph");
    command.add_option("inputs", check_.inputs, "Rule sets, dialect files and .graph files");
    add_rule_options(command, check_.rules);
    command.add_flag("--json", check_.json,
                     "Print the mistakes, the order and the options as JSON");
    command.callback([this] {
      if (check_.inputs.empty() && check_.rules.sets.empty())
        throw CLI::RequiredError("A set or a graph");
      passed_ = check_command(check_);
    });
  }

  void add_format() {
    CLI::App& command = add("fmt", "Format rule and dialect files in place", "--check rules/");
    command.add_option("paths", format_.paths,
                       "Files, folders (default: this one), or - for standard input");
    command.add_flag("--check", format_.check,
                     "Change nothing: print the diff, and fail if there is one");
    command.callback([this] { passed_ = format_command(format_); });
  }

  void add_test() {
    CLI::App& command =
        add("test", "Run the golden-file tests in .cases files", "tests/ -k silu --update");
    command.add_option("paths", test_.paths, "Files and folders (default: this one)");
    command.add_option("-k,--filter", test_.filter,
                       "Run only the cases with this in their name or their file's");
    command.add_flag("--update", test_.update, "Make each case expect the result that it gives");
    command.add_flag("--coverage", test_.coverage, "List the rules that no case fires");
    command.add_option("--junit", test_.junit, "Write the results as JUnit XML")
        ->type_name("FILE")
        ->check(refuse_sources);
    command.callback([this] { passed_ = test_command(test_); });
  }

  void add_explain() {
    CLI::App& command = add("explain", "Tell why a rule does not fire, or where a node came from",
                            "step.graph -r my.rules --rule fuse_silu --at %y");
    add_job_options(command, explain_.job);
    command.add_option("--rule", explain_.rule, "Show this rule's nearest misses")
        ->type_name("NAME");
    command.add_option("--at", explain_.value, "Look at this value alone, and tell its history")
        ->type_name("%VALUE");
    command.callback([this] {
      if (explain_.rule.empty() && (explain_.value.empty() || explain_.value == "%"))
        throw CLI::RequiredError("--rule or --at");
      explain_command(explain_);
    });
  }

  void add_view() {
    CLI::App& command = add("view", "Draw a graph, and what rules do to it",
                            "step.graph -r zero3 -D world=4 -o step.html");
    add_job_options(command, view_.job);
    command
        .add_option("-o,--output", view_.output,
                    "An .html page, a Graphviz .dot file, or - for Graphviz on standard output")
        ->type_name("FILE")
        ->required()
        ->check([](const std::string& path) {
          return path == "-" || path.ends_with(".html") || path.ends_with(".dot")
                     ? ""
                     : "the name must end in .html or .dot";
        });
    command.callback([this] { view_command(view_); });
  }

  void add_plan() {
    CLI::App& command = add("plan", "Predict a step's memory and time",
                            "step.graph -r zero3 -r schedule -D world=8 -D memory_budget=40GiB");
    add_job_options(command, plan_.job);
    command.add_option("--json", plan_.json, "Write the figures as JSON, or with - print them")
        ->type_name("FILE")
        ->check(refuse_sources);
    CLI::Option* trace =
        command.add_option("--trace", plan_.trace, "Write the timeline as a trace for Perfetto")
            ->type_name("FILE")
            ->check(refuse_sources);
    CLI::Option* search =
        command
            .add_flag("--search", plan_.search,
                      "List the best meshes and sets for -D world=N and -D device_memory=SIZE")
            ->excludes(trace);
    command
        .add_option("--node", plan_.node, "The ranks of one machine, within which tp and sp stay")
        ->type_name("N")
        ->capture_default_str()
        ->check(CLI::Range(1, 1 << 20))
        ->needs(search);
    command.callback([this] { (plan_.search ? search_command : plan_command)(plan_); });
  }

  void add_prove() {
    CLI::App& command = add("prove", "Prove that the ranks together compute a graph",
                            "step.graph -r tensor_parallel -r zero3 -D mesh=dp_shard:64,tp:8");
    add_job_options(command, prove_);
    command.callback([this] { passed_ = prove_command(prove_); });
  }

  void add_lsp() {
    CLI::App& command = add("lsp", "Serve an editor, on standard input and output",
                            "--graph step.graph -r zero3 -D world=4");
    command.add_option("--graph", lsp_.graph, "Show how often each rule fires on this graph")
        ->type_name("FILE");
    add_rule_options(command, lsp_.rules);
    add_sizes(command, lsp_.sizes);
    command.add_flag("--stdio", "Changes nothing; some editors pass it");
    command.callback([this] { lsp_command(lsp_); });
  }

  CLI::App app_{"Rewrites graphs with rules that it reads at run time.", "regraft"};
  RewriteArguments rewrite_;
  CheckArguments check_;
  FormatArguments format_;
  TestArguments test_;
  ExplainArguments explain_;
  ViewArguments view_;
  PlanArguments plan_;
  JobArguments prove_, lsp_;
  bool passed_ = true;
};

int run(std::span<char*> words) {
  for (const auto& [name, summary] : kPythonCommands) {
    if (words.size() > 1 && std::string_view(words[1]) == name)
      hand_over_to_python(words.subspan(1));
  }
  return CommandLine().run(words);
}

}  // namespace
}  // namespace regraft::impl::cli

int main(int count, char** words) {
  try {
    return regraft::impl::cli::run({words, static_cast<std::size_t>(count)});
  } catch (const regraft::Error& error) {
    std::cerr << error.what() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "regraft: error: " << error.what() << '\n';
  }
  return regraft::impl::cli::kBadInput;
}
