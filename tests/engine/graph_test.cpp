#include <algorithm>
#include <boost/graph/graph_concepts.hpp>
#include <boost/graph/graphviz.hpp>
#include <boost/graph/topological_sort.hpp>
#include <random>
#include <sstream>

#include "analysis/order.hpp"
#include "ir/boost_graph.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

BOOST_CONCEPT_ASSERT((boost::BidirectionalGraphConcept<Graph>));
BOOST_CONCEPT_ASSERT((boost::VertexAndEdgeListGraphConcept<Graph>));
BOOST_CONCEPT_ASSERT((boost::AdjacencyGraphConcept<Graph>));

Module diamond() {
  return read(graph_file(R"(
    %x = input : f32[2, 2]
    %v, %i = aten.max.dim(%x, 0) : f32[2], i64[2]
    %n = aten.neg(%v) : f32[2]
    %c = aten.cat([%v, %n, %v]) : f32[6]
    return %c, %i)"));
}

NodeId node(const Graph& graph, std::string_view name) {
  return graph.definition(graph.find_value(name));
}

}  // namespace

TEST_CASE("edges are uses, of every result and inside lists") {
  const Module module = diamond();
  const Graph& graph = module.graphs[0];
  CHECK(num_edges(graph) == 7);
  CHECK(out_degree(node(graph, "v"), graph) == 4);
  CHECK(in_degree(node(graph, "c"), graph) == 3);
  CHECK(dependence(graph, node(graph, "c"), node(graph, "x")).holds);
  CHECK_FALSE(dependence(graph, node(graph, "n"), node(graph, "c")).holds);
}

TEST_CASE("Boost.Graph's algorithms run on the graph") {
  Module module = diamond();
  Graph& graph = module.graphs[0];
  std::vector<NodeId> order;
  boost::topological_sort(graph, std::back_inserter(order));
  CHECK(std::ranges::equal(order | std::views::reverse, graph.nodes()));

  std::ostringstream dot;
  boost::write_graphviz(dot, graph);
  CHECK_CONTAINS(dot.str(), "2->3");

  graph.set_operand(graph.slot(node(graph, "n"), 0), graph.find_value("c"));
  CHECK_THROWS_AS(boost::topological_sort(graph, std::back_inserter(order)), boost::not_a_dag);
}

TEST_CASE("order and use lists survive random edits") {
  Module module = diamond();
  Graph& graph = module.graphs[0];
  const Operator& neg = graph.op(node(graph, "n"));
  const ValueId x = graph.find_value("x");
  const List arguments{x};
  const List types{graph.type(x)};
  std::vector<NodeId> expected{graph.insert(neg, arguments, types)};
  std::mt19937 random(1);
  for (int edit = 0; edit < 5000; ++edit) {
    // Most insertions crowd one place, which is what uses up the labels there.
    const auto place =
        expected.begin() + std::ptrdiff_t(random() % 4 == 0 ? random() % expected.size() : 0);
    if (random() % 5 == 0 && place + 1 != expected.end()) {
      graph.erase(*place);
      expected.erase(place);
    } else {
      expected.insert(place, graph.insert(neg, arguments, types, *place));
    }
  }
  CHECK(std::ranges::equal(graph.nodes() | std::views::drop(5), expected));
  const auto unordered = [&graph](NodeId a, NodeId b) { return !graph.precedes(a, b); };
  CHECK(std::ranges::adjacent_find(expected, unordered) == expected.end());
  CHECK(std::ranges::distance(graph.uses(x)) == std::ssize(expected) + 1);
}

}  // namespace regraft::impl::testing
