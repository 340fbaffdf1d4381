#include "cli/commands.hpp"

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <span>

#include "cli/system.hpp"
#include "ir/text.hpp"
#include "rewrite/rewrite.hpp"
#include "syntax/diff.hpp"
#include "syntax/graph_printer.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::cli {
namespace {

class Stopwatch {
 public:
  /// The seconds since the last lap.
  double lap() {
    const auto start = std::exchange(last_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(last_ - start).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

std::string_view read_input(Sources& sources, const std::string& path) {
  return path == "-" ? sources.read("<stdin>", std::cin) : sources.read(path);
}

/// Rules may name operators that only the graphs declare.
std::shared_ptr<const RuleSet> load(const RuleArguments& arguments, const Sources& sources,
                                    std::span<const std::string_view> graphs) {
  LoadRequest request{standard_folder(), arguments.sets};
  for (const std::string& definition : arguments.definitions) {
    const std::size_t sign = definition.find('=');
    request.options[definition.substr(0, sign)] = definition.substr(sign + 1);
  }
  request.declare_operator = [&](std::string_view name) {
    std::string text;
    for (const std::string_view graph : graphs) {
      if (text.empty()) text = find_declaration(sources, graph, name);
    }
    return text;
  };
  auto rules = load_rules(request);
  for (const Diagnostic& warning : rules->warnings) std::cerr << render(warning) << '\n';
  return rules;
}

void print_order(const RuleSet& rules) {
  std::string out;
  for (const Pass& pass : rules.passes) {
    out += concat(to_string(pass.stage()), ": ", pass.set(), ": ",
                  join(pass.rules(), ", ", &Rule::name),
                  pass.once() ? " (once)\n" : " (to a fixpoint)\n");
  }
  for (const auto& [name, value] : rules.options)
    out += concat("option ", name, " = ", to_string(value), "\n");
  Output("-", std::move(out)).publish();
}

}  // namespace

void rewrite_command(const RewriteArguments& arguments) {
  Sources sources;
  const std::string_view text = read_input(sources, arguments.graph);
  const auto rules = load(arguments.rules, sources, {&text, 1});

  nlohmann::ordered_json stats;
  Stopwatch clock;
  Module module = read_module(sources, text, rules->dialects);
  stats["parse_seconds"] = clock.lap();
  sources = {};  // the graph does not point into its text, which is a fifth of the memory
  const std::string before = arguments.diff ? print(module) : "";
  clock.lap();
  const Report report = rewrite(module, *rules);
  stats["rewrite_seconds"] = clock.lap();
  std::string after = print(module);
  stats["print_seconds"] = clock.lap();
  stats["fired"] = report.fired;
  for (const auto* notes : {&report.skipped, &report.refusals}) {
    for (const Diagnostic& note : *notes) std::cerr << render(note) << '\n';
  }

  // All files are written before any is put in place, so that a failure leaves them as they were.
  std::vector<Output> outputs;
  if (!arguments.stats.empty()) outputs.emplace_back(arguments.stats, stats.dump(2) + "\n");
  if (arguments.diff) {
    outputs.emplace_back(
        "-", unified_diff(before, after, arguments.graph, arguments.graph + " (rewritten)"));
  }
  if (!arguments.diff || arguments.output != "-")
    outputs.emplace_back(arguments.output, std::move(after));
  for (Output& output : outputs) output.publish();
}

bool check_command(const CheckArguments& arguments) {
  Sources sources;
  RuleArguments given = arguments.rules;
  std::vector<std::string_view> graphs;
  for (const std::string& input : arguments.inputs) {
    if (input == "-" || input.ends_with(".graph")) {
      graphs.push_back(read_input(sources, input));
    } else {
      given.sets.push_back(input);
    }
  }
  const auto rules = load(given, sources, graphs);
  for (const std::string_view graph : graphs) read_module(sources, graph, rules->dialects);
  if (!given.sets.empty()) print_order(*rules);
  return rules->warnings.empty();
}

}  // namespace regraft::cli
