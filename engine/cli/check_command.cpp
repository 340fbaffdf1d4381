#include "cli/commands.hpp"
#include "cli/job.hpp"
#include "cli/system.hpp"
#include "ir/text.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::impl::cli {
namespace {

void print_order(const RuleSet& rules) {
  std::string out;
  for (const Pass& pass : rules.passes) {
    out += concat(to_string(pass.stage()), ": ", pass.set(), ": ",
                  join(pass.rules(), ", ", &Rule::name),
                  pass.once() ? " (once)\n" : " (to a fixpoint)\n");
  }
  for (const auto& [name, value] : rules.options)
    out += concat("option ", name, " = ", to_string(value), "\n");
  print_out(std::move(out));
}

}  // namespace

bool check_command(const CheckArguments& arguments) {
  Sources sources;
  RuleArguments given = arguments.rules;
  std::vector<Where> graphs;
  for (const std::string& input : arguments.inputs) {
    if (input == "-" || input.ends_with(".graph")) {
      graphs.push_back(read_input(sources, input));
    } else {
      given.sets.push_back(input);
    }
  }
  const auto rules = load(given, sources, graphs);
  for (const Where graph : graphs) read_module(sources, graph, rules->dialects);
  if (!given.sets.empty()) print_order(*rules);
  return rules->warnings.empty();
}

}  // namespace regraft::impl::cli
