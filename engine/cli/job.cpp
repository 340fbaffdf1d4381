#include "cli/job.hpp"

#include <cctype>
#include <iostream>
#include <set>

#include "cli/system.hpp"
#include "ir/text.hpp"
#include "syntax/graph_reader.hpp"
#include "tools/case_file.hpp"
#include "tools/profile.hpp"

namespace regraft::impl::cli {
namespace {

RuleFilter named_rules(const RuleSet& rules, const std::vector<std::string>& names) try {
  if (names.empty()) return {};
  std::set<const Rule*> named;
  for (const std::string& name : names) {
    for (const Rule* rule : find_rules(rules, name)) named.insert(rule);
  }
  return [named](const Rule& rule) { return named.contains(&rule); };
} catch (const Fault& fault) {
  throw Error(rules.sources.diagnose(fault));
}

/// As a whole word that is no value's name.
bool mentions(Where text, const std::string& symbol) {
  const auto joins = [text](std::size_t at) {
    return at < text.size() && (std::isalnum(static_cast<unsigned char>(text[at])) != 0 ||
                                Where("_%").find(text[at]) != Where::npos);
  };
  std::size_t at = text.find(symbol);
  while (at != Where::npos && (joins(at - 1) || joins(at + symbol.size())))
    at = text.find(symbol, at + 1);
  return at != Where::npos;
}

}  // namespace

Where read_input(Sources& sources, const std::string& path) {
  if (is_model(path)) return sources.add(path, Host().read_model(path));
  return path == "-" ? sources.read("<stdin>", std::cin) : sources.read(path);
}

std::shared_ptr<const RuleSet> load(const RuleArguments& arguments, const Sources& sources,
                                    std::span<const Where> graphs) {
  LoadRequest request{standard_folder(), arguments.sets};
  for (const std::string& definition : arguments.definitions) {
    const std::size_t sign = definition.find('=');
    request.options[definition.substr(0, sign)] = definition.substr(sign + 1);
  }
  request.declare_operator = [&](std::string_view name) {
    std::string text;
    for (const Where graph : graphs) {
      if (text.empty()) text = find_declaration(sources, graph, name);
    }
    return text;
  };
  auto rules = load_rules(request);
  for (const Diagnostic& warning : rules->warnings) std::cerr << render(warning) << '\n';
  return rules;
}

Job::Job(const JobArguments& arguments, Progress& progress) {
  Sources sources;  // the graph does not point into its text, which is a fifth of the memory
  const std::string& path = arguments.graph;
  const auto reader = std::make_shared<Host>();
  const Where text =
      is_model(path) ? sources.add(path, reader->read_model(path)) : read_input(sources, path);
  *this = Job(arguments, sources, text, progress, reader);
}

Job::Job(const JobArguments& arguments, Sources& sources, Where text, Progress& progress,
         std::shared_ptr<Host> reader)
    : host(std::move(reader)) {
  Conditions& conditions = settings.conditions;
  if (!arguments.profile.empty())
    conditions.profile = read_profile(sources, read_input(sources, arguments.profile));
  for (const std::string& size : arguments.sizes) {
    const std::size_t sign = size.find('=');
    if (!mentions(text, size.substr(0, sign)))
      throw Error({.message = concat("--size ", size, " names no symbol of the graph")});
    conditions.sizes[size.substr(0, sign)] = std::stoll(size.substr(sign + 1));
  }
  RuleArguments given{arguments.rules.sets, {}};
  for (const auto& [name, value] : conditions.profile.hardware)
    given.definitions.push_back(concat(name, "=", value));
  std::ranges::copy(arguments.rules.definitions, std::back_inserter(given.definitions));
  rules = load(given, sources, {&text, 1});
  settings.oracle = host->oracle(rules->dialects);
  settings.disabled = named_rules(*rules, arguments.disabled);
  settings.max_firings = arguments.max_firings.value_or(settings.max_firings);
  progress.show("reading the graph");
  StepTimer clock;
  module = read_module(sources, text, rules->dialects);
  parse_seconds = clock.lap();
  progress.show("rewriting");
}

}  // namespace regraft::impl::cli
