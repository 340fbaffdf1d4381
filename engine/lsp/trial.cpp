#include "lsp/trial.hpp"

#include <algorithm>
#include <chrono>

#include "ir/text.hpp"
#include "tools/explain.hpp"

namespace regraft::impl::lsp {
namespace {

constexpr std::chrono::seconds kPatience{60};
constexpr std::size_t kLongestTitle = 160;  // bytes

/// It is no `std::exception`, so nothing on the way takes it for a mistake in a rule.
struct Interrupted {};

std::string one_line(std::string text) {
  text = printable(text.substr(0, text.find('\n')));
  if (text.size() <= kLongestTitle) return text;
  text.resize(kLongestTitle);
  while (!is_utf8(text)) text.pop_back();
  return text + "…";
}

Finding failure(std::string_view lead, const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  const bool told = ours != nullptr && !ours->diagnostics().empty();
  return {one_line(concat(lead, told ? ours->diagnostics()[0].message : error.what())),
          error.what()};
}

Finding finding(const Explanation& explanation, const Statement& rule, const Snapshot& snapshot) {
  const std::string graph = snapshot.settings.graph.filename();
  std::string title = concat("fires ", counted(explanation.firings, "time"), " on ", graph);
  if (explanation.firings == 0)
    title = concat("does not fire on ", graph, ": ", explanation.reason);
  std::string detail = explanation.text;
  if (rule.keyword() == "ensure" && explanation.ran) {  // it would have stopped the rewriting
    title = "holds on " + graph;
    detail = title + "\n";
  }
  if (!snapshot.unknown_options.empty())
    detail += concat("\nNo loaded set has these options: ", join(snapshot.unknown_options), "\n");
  return {one_line(title), detail};
}

Trial rewrite_with(const RuleSet& rules, Subject& subject, const Snapshot& snapshot) {
  const Document& document = *snapshot.document;
  std::vector<const Rule*> own;
  std::vector<const Statement*> statements;
  std::map<std::string, bool> is_ours;
  for (const Pass& pass : rules.passes) {
    for (const Rule* rule : pass.rules()) {
      const Diagnostic place = rules.sources.diagnose({rule->where, ""});
      const auto [file, is_new] = is_ours.try_emplace(place.file);
      if (is_new) file->second = snapshot.find(place.file) == &document;
      if (!file->second || std::ranges::count(own, rule) > 0) continue;
      own.push_back(rule);
      statements.push_back(document.statement_at(document.subject(place).begin()));
    }
  }
  const std::vector<Explanation> explanations =
      survey(subject.module, rules, own, subject.settings);
  Trial trial{.otherwise = {"not run", "No set that is loaded runs this rule."}};
  for (std::size_t i = 0; i < own.size(); ++i)
    trial.findings[own[i]->name] = finding(explanations[i], *statements[i], snapshot);
  return trial;
}

}  // namespace

const Finding& Trial::of(const Statement& rule) const {
  const std::vector<Where> names = rule.names();
  const auto found = names.empty() ? findings.end() : findings.find(names[0]);
  return found == findings.end() ? otherwise : found->second;
}

std::optional<Trial> try_rules(const Snapshot& snapshot, const GraphReader& read_graph,
                               const std::atomic<bool>& cancelled) {
  using Clock = std::chrono::steady_clock;
  const std::string graph = snapshot.settings.graph.filename();
  std::string lead = "not run, as the rules do not load: ";
  try {
    const auto rules = load_rules(snapshot.request());
    lead = concat("not run, as ", graph, " cannot be read: ");
    if (cancelled) return std::nullopt;
    Subject subject = read_graph(snapshot.settings, *rules);
    lead = concat("rewriting ", graph, " fails: ");
    subject.settings.poll = [&cancelled, deadline = Clock::now() + kPatience] {
      if (cancelled || Clock::now() > deadline) throw Interrupted();
    };
    return rewrite_with(*rules, subject, snapshot);
  } catch (const Interrupted&) {
    if (cancelled) return std::nullopt;
    return Trial{
        .otherwise = {concat("rewriting ", graph, " was stopped after ", kPatience.count(), " s"),
                      "Choose a smaller graph, or run 'regraft explain', which takes its time."}};
  } catch (const std::exception& error) {
    return Trial{.otherwise = failure(lead, error)};
  }
}

}  // namespace regraft::impl::lsp
