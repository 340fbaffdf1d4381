#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "cli/job.hpp"
#include "cli/system.hpp"
#include "ir/text.hpp"
#include "syntax/graph_reader.hpp"
#include "tools/case_file.hpp"

namespace regraft::impl::cli {
namespace {

using Json = nlohmann::ordered_json;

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

Json json_of(const Diagnostic& diagnostic) {
  constexpr std::array kSeverities{"error", "warning", "note"};
  const auto text = [](const std::string& given) { return given.empty() ? Json() : Json(given); };
  const auto place = [&](std::size_t n) { return diagnostic.line == 0 ? Json() : Json(n); };
  return {{"severity", kSeverities.at(static_cast<std::size_t>(diagnostic.severity))},
          {"message", diagnostic.message},
          {"hint", text(diagnostic.hint)},
          {"file", text(diagnostic.file)},
          {"line", place(diagnostic.line)},
          {"column", place(diagnostic.column)},
          {"end_column", place(diagnostic.column + diagnostic.length)}};
}

/// JSON has no number for `inf` and `nan`, so they are spelt as in a file.
Json json_of(const Term& option) {
  if (const auto* whole = option.get<std::int64_t>()) return *whole;
  if (const auto* real = option.get<double>(); real != nullptr && std::isfinite(*real))
    return *real;
  if (const auto* truth = option.get<bool>()) return *truth;
  return option.is<std::string>() ? option.as<std::string>() : to_string(option);
}

/// `rules` is null if they did not load.
void print_json(const RuleSet* rules, std::vector<Diagnostic> diagnostics) {
  Json out{{"diagnostics", Json::array()}, {"order", Json::array()}, {"options", Json::object()}};
  if (rules != nullptr) {
    diagnostics.insert(diagnostics.end(), rules->warnings.begin(), rules->warnings.end());
    for (const Pass& pass : rules->passes) {
      Json names = Json::array();
      for (const Rule* rule : pass.rules()) names.push_back(rule->name);
      out["order"].push_back({{"stage", to_string(pass.stage())},
                              {"set", pass.set()},
                              {"once", pass.once()},
                              {"rules", std::move(names)}});
    }
    for (const auto& [name, value] : rules->options) out["options"][name] = json_of(value);
  }
  for (const Diagnostic& each : diagnostics) out["diagnostics"].push_back(json_of(each));
  print_out(out.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace

bool check_command(const CheckArguments& arguments) {
  Sources sources;
  RuleArguments given = arguments.rules;
  std::shared_ptr<const RuleSet> rules;
  try {
    std::vector<Where> graphs;
    for (const std::string& input : arguments.inputs) {
      if (input == "-" || input.ends_with(".graph") || is_model(input)) {
        graphs.push_back(read_input(sources, input));
      } else {
        given.sets.push_back(input);
      }
    }
    rules = load(given, sources, graphs);
    for (const Where graph : graphs) read_module(sources, graph, rules->dialects);
  } catch (const Error& error) {
    if (arguments.json) print_json(rules.get(), error.diagnostics());
    throw;
  }
  if (arguments.json) print_json(rules.get(), {});
  if (!arguments.json && !given.sets.empty()) print_order(*rules);
  return rules->warnings.empty();
}

}  // namespace regraft::impl::cli
