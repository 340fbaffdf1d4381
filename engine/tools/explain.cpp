// A rule is probed three times: on the input, when its pass is done, and on the result. The middle
// one gives the misses. The other two find a match that an earlier rule took away, and one that a
// later rule brought about.
#include "tools/explain.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "ir/text.hpp"
#include "syntax/graph_printer.hpp"
#include "tools/history.hpp"
#include "tools/probe.hpp"

namespace regraft::impl {
namespace {

constexpr std::size_t kMostShown = 5;

const Pass& pass_of(const RuleSet& rules, const Rule& rule) {
  return *std::ranges::find_if(rules.passes, [&rule](const Pass& pass) {
    return std::ranges::count(pass.rules(), &rule) > 0;
  });
}

std::string cite(const RuleSet& rules, const Rule& rule) {
  return concat("rule '", rule.name, "' (", rules.sources.location(rule.where), ")");
}

std::string in_graph(const Module& module, const Graph& graph) {
  return module.graphs.size() > 1 ? concat(" in graph '", graph.header().name, "'") : "";
}

/// "mul" for aten.mul.Tensor, aten.mul.Scalar and aten.mul_.Tensor.
std::string_view family(std::string_view op) {
  op.remove_prefix(op.find('.') + 1);
  op = op.substr(0, op.find('.'));
  return op.substr(0, op.find_last_not_of('_') + 1);
}

void collect_roots(std::span<const Step> steps, std::set<std::string>& operators) {
  for (const Step& step : steps) {
    if (step.form == Step::Form::call && step.slot == Rule::kRoot) operators.insert(step.op->name);
    for (const auto& branch : step.branches) collect_roots(branch, operators);
  }
}

/// Follows one rule through a rewrite.
class Inquiry {
 public:
  Inquiry(const Rule& rule, Module& module, const RuleSet& rules, const History& history,
          const std::string& value, const RewriteSettings& settings)
      : settings_(settings),
        rule_(rule),
        pass_(pass_of(rules, rule)),
        module_(module),
        rules_(rules),
        history_(history),
        value_(value) {}

  void before() {
    for (Graph& graph : module_.graphs)
      visit(graph, [this](Probe& probe, Place place) {
        if (auto matched = probe.rehearse(place.node); !matched.empty())
          early_.push_back({sighting(place), std::move(matched)});
      });
  }

  void after_pass(const Pass& pass, Graph& rewritten) {
    if (&pass != &pass_) return;
    for (const Record& record : history_.records()) {
      if (record.rule == &rule_) fired_.insert(record.root);
    }
    for (Graph& graph : module_.graphs) {
      if (&graph != &rewritten && pass.stage() != Stage::layout) continue;
      turn_ends_[&graph] = history_.records().size();
      visit(graph, [this](Probe& probe, Place place) { note_miss(probe, place); });
    }
  }

  Explanation explanation() && {
    const std::string title = cite(rules_, rule_);
    if (settings_.disabled && settings_.disabled(rule_))
      return {.reason = "it is disabled", .text = title + " is disabled\n"};
    if (const std::string reason = why_no_turn(); !reason.empty())
      return {.reason = reason, .text = concat(title, " did not run: ", reason, "\n")};
    for (const auto& [seen, matched] : early_) note_forestalled(seen, matched);
    for (Graph& graph : module_.graphs)
      visit(graph, [this](Probe& probe, Place place) { note_late(probe, place); });
    const std::vector<std::string> roots = firings();
    const Groups groups = grouped_misses();
    const bool rootless = groups.empty() && roots.empty() && value_.empty();
    return {.ran = true,
            .firings = roots.size(),
            .reason = roots.empty() ? summary(groups) : "",
            .text = title + headline(roots) + (rootless ? absent_root() : nearest(groups))};
  }

 private:
  /// A node as it was when it was probed.
  struct Sighting {
    Place place;
    std::string name, line;
  };
  struct Finding {
    Sighting seen;
    Miss miss;
  };
  /// One finding of each kind, and how many there are of that kind.
  using Groups = std::vector<std::pair<const Finding*, std::size_t>>;

  Sighting sighting(Place place) const {
    const Graph& graph = *place.graph;
    return {place, describe(graph, place.node) + in_graph(module_, graph),
            print(graph, place.node)};
  }

  std::string at() const { return value_.empty() ? "" : " at %" + value_; }

  void visit(Graph& graph, const std::function<void(Probe&, Place)>& look) {
    if (!applies(pass_, graph)) return;
    Workspaces workspaces(module_, rules_.formulas, settings_.oracle, settings_.conditions);
    Probe probe(rule_, workspaces.of(graph));
    const ValueId wanted = value_.empty() ? ValueId() : graph.find_value(value_);
    const std::vector<NodeId> nodes(graph.nodes().begin(), graph.nodes().end());
    for (const NodeId node : nodes) {
      if (settings_.poll) settings_.poll();
      const bool in_stage = pass_.stage() != Stage::layout || graph.op(node).role == Role::param;
      const bool asked = value_.empty() || (wanted && graph.definition(wanted) == node);
      if (in_stage && asked && !fired_.contains({&graph, node})) look(probe, {&graph, node});
    }
  }

  void note_miss(Probe& probe, Place place) {
    operators_.insert(place.graph->op(place.node).name);
    const auto events = history_.of(place);
    if (!events.empty() && events[0].edit == Record::Edit::made &&
        &history_.rule(events[0]) == &rule_)
      return;
    Miss miss =
        probe.miss(place.node)
            .value_or(
                Miss{Miss::kWholeMatch, rule_.where,
                     rule_.once
                         ? "it matches now, but the rule is 'once' and had already passed this node"
                         : "it matches, but rewriting was stopped"});
    if (!miss.remote || !value_.empty())
      misses_.insert_or_assign(place, Finding{sighting(place), std::move(miss)});
  }

  /// The first edit of one of the nodes, from a given firing on.
  const History::Event* first_edit(const Graph* graph, const std::vector<NodeId>& nodes,
                                   std::size_t from, bool only_erasing = false) const {
    const History::Event* first = nullptr;
    for (const NodeId node : nodes) {
      for (const History::Event& event : history_.of({graph, node})) {
        if (only_erasing && event.edit != Record::Edit::erased) continue;
        if (event.firing >= from && (first == nullptr || event.firing < first->firing))
          first = &event;
      }
    }
    return first;
  }

  void note_forestalled(const Sighting& seen, const std::vector<NodeId>& matched) {
    // A match may outlast a new operand, but not the loss of a node.
    const History::Event* edit = first_edit(seen.place.graph, matched, 0, true);
    if (edit == nullptr || &pass_of(rules_, history_.rule(*edit)) > &pass_)
      edit = first_edit(seen.place.graph, matched, 0);
    if (fired_.contains(seen.place) || edit == nullptr) return;
    const Rule& other = history_.rule(*edit);
    const Pass& its_pass = pass_of(rules_, other);
    if (&other == &rule_ || &its_pass > &pass_) return;
    Miss miss{
        Miss::kWholeMatch, rule_.where,
        concat("it matches in the input, but ", cite(rules_, other), " changed the match first"),
        its_pass.set() == pass_.set()
            ? "the earlier rule, and the earlier node, go first"
            : concat("to run first, add 'before ", its_pass.set(), "' to the file")};
    misses_.insert_or_assign(seen.place, Finding{seen, std::move(miss)});
  }

  void note_late(Probe& probe, Place place) {
    const auto turn_end = turn_ends_.find(place.graph);
    if (turn_end == turn_ends_.end()) return;
    const History::Event* edit =
        first_edit(place.graph, probe.rehearse(place.node), turn_end->second);
    if (edit == nullptr) return;
    const Rule& other = history_.rule(*edit);
    const std::string& set = pass_of(rules_, other).set();
    Miss miss{Miss::kWholeMatch, rule_.where,
              concat("it matches only after ", cite(rules_, other), ", which runs later"),
              set == pass_.set() ? "move this rule below that one"
                                 : concat("to run later, add 'after ", set, "' to the file")};
    misses_.insert_or_assign(place, Finding{sighting(place), std::move(miss)});
  }

  std::string why_no_turn() const {
    const auto takes_it = [this](const Graph& graph) { return applies(pass_, graph); };
    if (std::ranges::none_of(module_.graphs, takes_it)) {
      return concat("it is for the stage '", to_string(pass_.stage()),
                    "', and no graph is at that stage");
    }
    return turn_ends_.empty() ? "rewriting was stopped before its turn" : "";
  }

  std::vector<std::string> firings() const {
    std::vector<std::string> roots;
    for (const Record& record : history_.records()) {
      if (record.rule == &rule_ && (value_.empty() || record.root_name == "%" + value_))
        roots.push_back(record.root_name + in_graph(module_, *record.root.graph));
    }
    return roots;
  }

  std::string headline(const std::vector<std::string>& roots) const {
    if (roots.empty()) return concat(" did not fire", at(), "\n");
    return concat(" fired ", counted(roots.size(), "time"), ", at ",
                  join(roots | std::views::take(kMostShown)),
                  roots.size() > kMostShown ? ", …\n" : "\n");
  }

  /// The furthest misses first. Those that stop at the same part of the rule are one group.
  Groups grouped_misses() const {
    Groups groups;
    for (const Finding& finding : misses_ | std::views::values) {
      const auto group = std::ranges::find_if(groups, [&finding](const auto& other) {
        const Miss& miss = other.first->miss;
        return miss.where.data() == finding.miss.where.data() && miss.hint == finding.miss.hint;
      });
      ++(group == groups.end() ? groups.emplace_back(&finding, 0) : *group).second;
    }
    std::ranges::stable_sort(groups, std::greater(), [](const auto& g) {
      return std::pair(g.first->miss.progress, g.first->miss.held);
    });
    return groups;
  }

  std::string summary(const Groups& groups) const {
    if (groups.empty()) return "no node is " + join(root_operators(), " or ");
    const auto& [seen, miss] = *groups.front().first;
    // With no caret under the rule, "this" needs its text.
    const bool points = miss.cause.starts_with("this ");
    return concat("at ", seen.name, ", ", miss.cause, points ? ": " : "", points ? miss.where : "");
  }

  std::string nearest(const Groups& groups) const {
    std::string out;
    for (const auto& [finding, count] : groups | std::views::take(kMostShown)) {
      const auto& [seen, miss] = *finding;
      const Fault note(miss.where, concat("at ", seen.name, ", ", miss.cause));
      out += concat("\n", render(rules_.sources.diagnose(note, Severity::note)),
                    "\n  node: ", seen.line, "\n");
      for (const std::string& line : miss.evidence) out += concat("  ", line, "\n");
      if (!miss.hint.empty()) out += concat("  hint: ", miss.hint, "\n");
      if (count > 1)
        out += concat("  It stops here at ", counted(count - 1, "more node"),
                      ". --at shows any one.\n");
    }
    return out;
  }

  std::set<std::string> root_operators() const {
    std::set<std::string> roots;
    collect_roots(rule_.steps, roots);
    return roots;
  }

  std::string absent_root() const {
    const std::set<std::string> roots = root_operators();
    std::vector<std::string> calls, similar;
    for (const std::string& op : operators_) {
      if (op.find('.') == std::string::npos) continue;
      const auto related = [&op](const std::string& root) {
        return family(op).find(family(root)) != Where::npos;
      };
      calls.push_back(op);
      if (std::ranges::any_of(roots, related)) similar.push_back(op);
    }
    const std::vector<std::string>& listed = similar.empty() ? calls : similar;
    return concat("When it runs, no node is ", join(roots, " or "), ".",
                  listed.empty() ? "" : concat(" The graph has ", join(listed), "."), "\n");
  }

  const RewriteSettings& settings_;
  const Rule& rule_;
  const Pass& pass_;
  Module& module_;
  const RuleSet& rules_;
  const History& history_;
  const std::string& value_;

  std::vector<std::pair<Sighting, std::vector<NodeId>>> early_;
  std::set<Place> fired_;
  std::map<Place, Finding> misses_;
  /// How many firings there had been when the rule's pass was done with each graph.
  std::map<const Graph*, std::size_t> turn_ends_;
  std::set<std::string> operators_;
};

std::string biography(Place place, const std::string& name, const Module& module,
                      const RuleSet& rules, const History& history) {
  const Graph& graph = *place.graph;
  std::string out = (graph.erased(place.node) ? "%" + name : print(graph, place.node)) +
                    in_graph(module, graph) + "\n";
  const auto events = history.of(place);
  if (events.empty() || events[0].edit != Record::Edit::made) out += "  is in the input\n";
  for (const History::Event& event : events) {
    const Record& record = history.records()[event.firing];
    out += concat("  ", to_string(event.edit), " by ", cite(rules, *record.rule), " at ",
                  record.root_name, ", in firing ", event.firing + 1, "\n");
  }
  if (const NodeId origin = history.origin(place)) {
    const std::string path = tag_text({&graph, origin}, "module");
    const std::string line = tag_text({&graph, origin}, "source");
    if (!line.empty()) out += concat("  source: ", printable(line), "\n");
    if (!path.empty()) out += concat("  module: ", printable(path), "\n");
  }
  return out;
}

Error no_such_value(const Module& module, const std::string& name) {
  std::vector<std::string> names;
  for (const Graph& graph : module.graphs) {
    for (std::size_t i = 0; i < graph.value_capacity(); ++i)  // erased ones too
      names.push_back(concat("%", graph.name(ValueId::at(i))));
  }
  return Error({.message = concat("there is no value %", name, ", before or after rewriting"),
                .hint = suggest("%" + name, names)});
}

std::vector<Explanation> inquire(Module& module, const RuleSet& rules,
                                 std::span<const Rule* const> asked, const std::string& value,
                                 RewriteSettings& settings, History& history) {
  std::vector<Inquiry> inquiries;
  for (const Rule* rule : asked)
    inquiries.emplace_back(*rule, module, rules, history, value, settings).before();
  settings.on_effort = [&settings](double effort) { settings.conditions.effort = effort; };
  settings.on_firing = [&history](const Record& record) { history.add(record); };
  settings.after_pass = [&inquiries](const Pass& pass, Graph& graph) {
    for (Inquiry& inquiry : inquiries) inquiry.after_pass(pass, graph);
  };
  rewrite(module, rules, settings);
  std::vector<Explanation> explanations;
  explanations.reserve(inquiries.size());
  for (Inquiry& inquiry : inquiries) explanations.push_back(std::move(inquiry).explanation());
  return explanations;
}

}  // namespace

std::string explain(Module& module, const RuleSet& rules, const Question& question,
                    RewriteSettings settings) try {
  History history;
  std::vector<const Rule*> asked;
  if (!question.rule.empty()) asked = find_rules(rules, question.rule);
  const auto explanations = inquire(module, rules, asked, question.value, settings, history);

  std::vector<std::string> parts;
  for (const Graph& graph : module.graphs) {
    if (const ValueId value = graph.find_value(question.value))
      parts.push_back(
          biography({&graph, graph.definition(value)}, question.value, module, rules, history));
  }
  if (parts.empty() && !question.value.empty()) throw no_such_value(module, question.value);
  for (const Explanation& explanation : explanations) parts.push_back(explanation.text);
  return join(parts, "\n");
} catch (const Fault& fault) {
  throw Error(rules.sources.diagnose(fault));
}

std::vector<Explanation> survey(Module& module, const RuleSet& rules,
                                std::span<const Rule* const> asked, RewriteSettings settings) try {
  History history;
  return inquire(module, rules, asked, "", settings, history);
} catch (const Fault& fault) {
  throw Error(rules.sources.diagnose(fault));
}

}  // namespace regraft::impl
