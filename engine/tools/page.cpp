// The user's text reaches the page only as JSON, which page/page.js puts into text nodes.
#include "tools/page.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ir/text.hpp"
#include "syntax/diff.hpp"
#include "syntax/graph_printer.hpp"
#include "tools/history.hpp"
#include "tools/plan_formats.hpp"

namespace regraft::impl {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kHtml =
#include "page.html.inc"
    ;
constexpr std::string_view kStyle =
#include "page.css.inc"
    ;
constexpr std::string_view kChartScript =
#include "chart.js.inc"
    ;
constexpr std::string_view kScript =
#include "page.js.inc"
    ;

/// One graph at one moment.
struct Snapshot {
  std::vector<NodeId> nodes;
  /// A replacement has the key of what it replaces, and so comes to stand beside it.
  std::vector<std::string> keys;
  std::vector<Json> cells;
};

Json cell_of(const Graph& graph, NodeId node, const History& history) {
  const Tags tags = graph.tags(node).with("module", None()).with("source", None());
  Json cell{{"text", print(graph, node) + print(tags)}, {"op", graph.op(node).name}};
  for (const ValueId result : graph.results(node)) cell["results"].push_back(graph.name(result));
  for (const UseId use : graph.operands(node))
    cell["operands"].push_back(graph.name(graph.value(use)));
  if (const NodeId origin = history.origin({&graph, node})) {
    for (const char* tag : {"module", "source"})
      cell[tag] = printable(tag_text({&graph, origin}, tag));
  }
  return cell;
}

Snapshot snapshot(const Graph& graph, const History& history) {
  Snapshot taken;
  for (const NodeId node : graph.nodes()) {
    taken.nodes.push_back(node);
    taken.keys.push_back(graph.result_count(node) > 0 ? describe(graph, node) : concat(node.index));
    taken.cells.push_back(cell_of(graph, node, history));
  }
  return taken;
}

void add_events(Snapshot& taken, const Graph& graph, const History& history) {
  for (std::size_t i = 0; i < taken.nodes.size(); ++i) {
    for (const History::Event& event : history.of({&graph, taken.nodes[i]})) {
      taken.cells[i]["events"].push_back({{"rule", history.rule_number(event)},
                                          {"edit", to_string(event.edit)},
                                          {"firing", event.firing + 1}});
    }
  }
}

/// Each row is [before, after] with null for a gap, or [both] where nothing happened.
Json rows_of(Snapshot before, Snapshot after) {
  const auto keys = [](const Snapshot& s) {
    return std::vector<std::string_view>(s.keys.begin(), s.keys.end());
  };
  Json rows = Json::array();
  LinePair next;
  const auto catch_up = [&](LinePair end) {
    for (; next.before < end.before; ++next.before)
      rows.push_back(Json::array({std::move(before.cells[next.before]), nullptr}));
    for (; next.after < end.after; ++next.after)
      rows.push_back(Json::array({nullptr, std::move(after.cells[next.after])}));
  };
  for (const LinePair& pair : common_lines(keys(before), keys(after))) {
    catch_up(pair);
    Json row =
        Json::array({std::move(before.cells[next.before++]), std::move(after.cells[next.after++])});
    if (row[0] == row[1]) row.erase(1);
    rows.push_back(std::move(row));
  }
  catch_up({before.nodes.size(), after.nodes.size()});
  return rows;
}

/// The step's predicted course, or null where its sizes are not known.
Json chart_of(Module& module, const RuleSet& rules, const Conditions& conditions) try {
  const Plan plan = make_plan(module, rules, conditions);
  Json chart{{"table", to_table(plan)},
             {"memory", Json::array()},
             {"stalls", Json::array()},
             {"link", Json::array()}};
  std::int64_t level = -1;
  for (const Plan::Moment& moment : plan.moments) {
    if (std::exchange(level, moment.live_bytes) != moment.live_bytes)
      chart["memory"].push_back({moment.stall.start, level});
    if (moment.stall.seconds > 0)
      chart["stalls"].push_back({moment.stall.start, moment.stall.end()});
    if (moment.link.seconds > 0) chart["link"].push_back({moment.link.start, moment.link.end()});
  }
  chart["seconds"] = plan.moments.back().work.end();
  chart["peak"] = size_text(plan.moments[plan.peak].live_bytes);
  return chart;
} catch (const Error&) {
  return nullptr;
}

/// With no `<` in it, nothing in the data can end its script element.
std::string embedded(const Json& data) {
  std::string out;
  for (const char letter : data.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    if (letter == '<') {
      out += "\\u003c";
    } else {
      out += letter;
    }
  }
  return out;
}

}  // namespace

std::string rewrite_to_page(Module& module, const RuleSet& rules, std::string_view title,
                            RewriteSettings settings) {
  History history;
  std::map<const Graph*, Snapshot> inputs;
  for (const Graph& graph : module.graphs) inputs.emplace(&graph, snapshot(graph, history));
  settings.on_firing = [&history](const Record& record) { history.add(record); };
  rewrite(module, rules, settings);

  Json data{{"title", title}, {"rewritten", !rules.passes.empty()}, {"rules", Json::array()}};
  data["plan"] = chart_of(module, rules, settings.conditions);
  for (const Rule* rule : history.rules()) {
    const std::filesystem::path place = rules.sources.location(rule->where);
    data["rules"].push_back(
        {{"name", rule->name},
         {"place", place.filename().string()},
         {"count", std::ranges::count(history.records(), rule, &Record::rule)}});
  }
  for (const Graph& graph : module.graphs) {
    Snapshot& input = inputs[&graph];  // empty for one that a rule has made
    Snapshot output = snapshot(graph, history);
    add_events(input, graph, history);
    add_events(output, graph, history);
    data["graphs"].push_back(
        {{"name", graph.header().name}, {"rows", rows_of(std::move(input), std::move(output))}});
  }
  return concat(kHtml, "<style>\n", kStyle,
                "</style>\n<script id=\"data\" type=\"application/json\">", embedded(data),
                "</script>\n<script>\n", kScript, kChartScript, "</script>\n");
}

}  // namespace regraft::impl
