#include "tools/suite.hpp"

#include <algorithm>

#include "ir/text.hpp"
#include "rewrite/rewrite.hpp"
#include "syntax/diff.hpp"
#include "syntax/graph_printer.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::impl {

struct Suite::Outcome {
  /// Null if they did not load.
  std::shared_ptr<const RuleSet> rules;
  std::string input, output;
  std::optional<Error> error;
  std::set<const Rule*> fired;
};

namespace {

using Expected = Section::Kind;

/// The messages without their places, which change with every edit of a rule file.
std::string messages(const Error& error) {
  std::string text;
  for (const Diagnostic& diagnostic : error.diagnostics()) {
    if (diagnostic.severity == Severity::error)
      text += concat("error: ", printable(diagnostic.message), "\n");
  }
  return text;
}

/// The lines that count, as an update would write them.
std::string tidied(Where text, bool graph) {
  std::string out;
  for (const Where line : split_lines(text)) {
    const Where words = trimmed(line);
    if (words.empty() || words.starts_with('#')) continue;
    out += concat(graph ? Where(line.begin(), words.end()) : words, "\n");
  }
  return out;
}

/// An expected graph counts in its canonical form, so that its spelling does not matter.
std::string expected_text(CaseFile& file, const Section& section, const RuleSet* rules) {
  std::error_code missing;
  if (section.kind == Expected::missing) return {};
  if (!section.file.empty() && !std::filesystem::exists(file.resolve(section.file), missing))
    return {};
  const Where text = file.content(section);
  if (section.kind == Expected::error) return tidied(text, false);
  try {
    return print(read_module(file.sources(), text, rules->dialects));
  } catch (const Error&) {
    return tidied(text, true);
  }
}

}  // namespace

Verdict Suite::run(CaseFile& file, const Case& given) try {
  const Section& section = given.expectation;
  const Outcome outcome = attempt(file, given);
  Verdict verdict;
  const auto fail = [&](const std::string& message, const std::string& hint = {}) {
    const Where where = section.kind == Expected::missing ? given.name : section.heading;
    verdict.faults.push_back(render(file.sources().diagnose({where, message, hint})));
  };
  // An update never turns a graph into an error or back, which a slip in a rule file would do to
  // all cases.
  if (outcome.error && section.kind != Expected::error) return {.faults = {outcome.error->what()}};
  if (!outcome.error && section.kind == Expected::error) {
    fail("the rules raise no error");
    return verdict;
  }
  if (outcome.rules) check_firings(file, given, outcome, verdict);

  const bool unchanged = section.kind == Expected::unchanged;
  const std::string actual = outcome.error ? messages(*outcome.error) : outcome.output;
  const std::string expected =
      unchanged ? outcome.input : expected_text(file, section, outcome.rules.get());
  verdict.diff = unified_diff(expected, actual, "expected", "actual");
  if (verdict.diff.empty()) return verdict;
  if (verdict.faults.empty() && !unchanged) verdict.update = actual;
  fail(unchanged          ? "the rules change the graph"
       : expected.empty() ? "nothing is expected yet"
                          : "the result differs",
       verdict.update ? "if this is right, run with --update" : "");
  return verdict;
} catch (const Fault& fault) {
  return {.faults = {render(file.sources().diagnose(fault))}};
} catch (const Error& error) {
  return {.faults = {error.what()}};
}

Suite::Outcome Suite::attempt(CaseFile& file, const Case& given) {
  const std::string path = file.resolve(given.input.file);
  const Where text = is_model(given.input.file) ? file.sources().add(path, host_.read_model(path))
                                                : file.content(given.input);
  Outcome outcome;
  try {
    outcome.rules = load(file, given, text);
    Module module = read_module(file.sources(), text, outcome.rules->dialects);
    outcome.input = print(module);
    rewrite(module, *outcome.rules,
            {.oracle = host_.oracle(outcome.rules->dialects),
             .on_firing = [&](const Record& record) { outcome.fired.insert(record.rule); },
             .on_retry = [&](const Rule& rule) { outcome.fired.insert(&rule); }});
    outcome.output = print(module);
  } catch (const RuleError& error) {
    outcome.fired.insert(&error.rule());
    outcome.error = error;
  } catch (const Error& error) {
    outcome.error = error;
  }
  return outcome;
}

std::shared_ptr<const RuleSet> Suite::load(CaseFile& file, const Case& given, Where input) {
  LoadRequest request{standard_folder_, file.sets(given), given.options};
  if (const auto known = loaded_.find({request.sets, request.options}); known != loaded_.end())
    return known->second;
  bool reusable = true;
  request.declare_operator = [&](std::string_view name) {
    reusable = false;
    return find_declaration(file.sources(), input, name);
  };
  auto rules = load_rules(request);
  for (const Rule& rule : rules->rules) coverage(*rules, rule);
  for (const Diagnostic& warning : rules->warnings) warnings_.insert(render(warning));
  if (reusable) loaded_[{request.sets, request.options}] = rules;
  return rules;
}

void Suite::check_firings(CaseFile& file, const Case& given, const Outcome& outcome,
                          Verdict& verdict) {
  const RuleSet& rules = *outcome.rules;
  const auto fired = [&](Where name) {
    return std::ranges::any_of(find_rules(rules, name),
                               [&](const Rule* rule) { return outcome.fired.contains(rule); });
  };
  const auto fail = [&](Where name, std::string_view what) {
    verdict.faults.push_back(
        render(file.sources().diagnose({name, concat("rule '", name, "' ", what)})));
  };
  for (const Rule* rule : outcome.fired) coverage(rules, *rule).fired = true;
  for (const Where name : given.fires) {
    if (!fired(name)) fail(name, "did not fire");
  }
  for (const Where name : given.never) {
    if (fired(name)) fail(name, "fired");
    for (const Rule* rule : find_rules(rules, name)) coverage(rules, *rule).opposed = true;
  }
}

Suite::Coverage& Suite::coverage(const RuleSet& rules, const Rule& rule) {
  const std::filesystem::path path = rules.sources.diagnose({rule.where, ""}).file;
  std::error_code unresolved;
  return coverage_[rule.standard ? path.stem() : std::filesystem::proximate(path, unresolved)]
                  [rule.name];
}

std::map<std::string, Suite::Gaps> Suite::gaps() const {
  std::map<std::string, Gaps> all;
  for (const auto& [file, rules] : coverage_) {
    for (const auto& [name, seen] : rules) {
      if (!seen.fired) all[file].unfired.push_back(name);
      if (!seen.opposed) all[file].unopposed.push_back(name);
    }
  }
  return all;
}

}  // namespace regraft::impl
