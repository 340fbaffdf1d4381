#include "tools/dot.hpp"

#include <boost/graph/graphviz.hpp>
#include <cmath>
#include <map>
#include <sstream>

#include "ir/boost_graph.hpp"
#include "ir/text.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl {
namespace {

constexpr std::size_t kLongestLabel = 120;  // bytes

/// Graphviz gives a meaning to backslashes and to entities, even between quotes.
std::string escaped(std::string_view raw) {
  std::string out;
  for (const char letter : printable(raw)) {
    const bool starts_character = (static_cast<unsigned char>(letter) & 0xc0U) != 0x80;
    if (out.size() >= kLongestLabel && starts_character) return out + "…";
    if (letter == '"' || letter == '\\') out += '\\';
    out += letter;
    if (letter == '&') out += "amp;";
  }
  return out;
}

/// Steps of the golden angle keep any number of hues apart.
std::string colour(std::size_t rule) {
  return std::to_string(std::fmod(0.58 + (0.381966 * static_cast<double>(rule)), 1.0)) + " 0.3 1";
}

void write_clusters(std::ostream& out, const Graph& graph, const History& history) {
  std::map<std::pair<bool, std::string>, std::vector<std::uint32_t>> members;
  for (const NodeId node : graph.nodes()) {
    const NodeId origin = history.origin({&graph, node});
    const std::string path = origin ? tag_text({&graph, origin}, "module") : "";
    if (!path.empty()) members[{graph.in_backward(node), path}].push_back(node.index);
  }
  for (const auto& [key, nodes] : members) {
    out << "subgraph cluster_" << nodes[0] << " { label=\"" << escaped(key.second)
        << (key.first ? " (backward)" : "") << "\"; " << join(nodes, "; ") << " }\n";
  }
}

void write_node(std::ostream& out, Place place, const History& history) {
  const Graph& graph = *place.graph;
  if (place.node == graph.boundary()) {
    out << "[style=invis, label=\"\"]";
    return;
  }
  out << "[label=\"" << escaped(print(graph, place.node));
  const auto events = history.of(place);
  if (!events.empty()) {
    out << "\\n"
        << to_string(events[0].edit) << " by " << escaped(history.rule(events[0]).name)
        << "\", fillcolor=\"" << colour(history.rule_number(events[0]));
  }
  out << (graph.in_backward(place.node) ? "\", style=\"filled,dashed\"]" : "\"]");
}

}  // namespace

std::string to_dot(const Module& module, const History& history) {
  std::ostringstream out;
  for (const Graph& graph : module.graphs) {
    boost::write_graphviz(
        out, graph, [&](std::ostream& to, NodeId node) { write_node(to, {&graph, node}, history); },
        boost::default_writer(),
        [&](std::ostream& to) {
          to << "label=\"" << escaped(graph.header().name) << "\"; labelloc=t; fontname=Helvetica\n"
             << "node [shape=box, style=filled, fillcolor=white, fontname=Courier, fontsize=10]\n";
          write_clusters(to, graph, history);
        });
  }
  return std::move(out).str();
}

}  // namespace regraft::impl
