// Makes `Graph` a Boost.Graph graph. Vertices are nodes, and an edge is a use: it runs from the
// node that defines a value to the node that uses it.
//
// As with boost::filtered_graph, num_vertices bounds the vertex indices and so counts erased nodes
// too, which lets the algorithms size their colour maps. `vertices` yields only the live ones.
#pragma once

#include <boost/graph/graph_traits.hpp>
#include <boost/graph/properties.hpp>
#include <boost/iterator/iterator_facade.hpp>
#include <boost/iterator/transform_iterator.hpp>
#include <boost/property_map/property_map.hpp>
#include <iterator>
#include <utility>

#include "ir/graph.hpp"

namespace regraft::impl::bgl {

/// Walks uses. `Walk` gives the use that follows a use, or an absent one at the end.
template <UseId (*Walk)(const Graph&, UseId)>
class EdgeIterator
    : public boost::iterator_facade<EdgeIterator<Walk>, UseId, std::forward_iterator_tag, UseId> {
 public:
  EdgeIterator() = default;
  EdgeIterator(const Graph& graph, UseId use) : graph_(&graph), use_(use) {}

 private:
  friend boost::iterator_core_access;
  UseId dereference() const { return use_; }
  bool equal(const EdgeIterator& other) const { return use_ == other.use_; }
  void increment() { use_ = Walk(*graph_, use_); }

  const Graph* graph_ = nullptr;
  UseId use_;
};

inline UseId first_out(const Graph& graph, NodeId node, std::size_t result = 0) {
  for (; result < graph.result_count(node); ++result) {
    if (const UseId use = graph.first_use(graph.result(node, result))) return use;
  }
  return {};
}

inline UseId next_out(const Graph& graph, UseId use) {
  if (const UseId next = graph.next_use(use)) return next;
  const ValueId value = graph.value(use);
  return first_out(graph, graph.definition(value), graph.result_index(value) + 1);
}

inline UseId first_in(const Graph& graph, NodeId node, std::size_t slot = 0) {
  for (; slot < graph.slots(node).size(); ++slot) {
    if (graph.holds_value(graph.slot(node, slot))) return graph.slot(node, slot);
  }
  return {};
}

inline UseId next_in(const Graph& graph, UseId use) {
  const NodeId node = graph.user(use);
  return first_in(graph, node, use.index - graph.slot(node, 0).index + 1);
}

inline UseId first_edge(const Graph& graph, NodeId node) {
  for (; node; node = graph.next(node)) {
    if (const UseId use = first_in(graph, node)) return use;
  }
  return {};
}

inline UseId next_edge(const Graph& graph, UseId use) {
  const UseId next = next_in(graph, use);
  return next ? next : first_edge(graph, graph.next(graph.user(use)));
}

struct Target {
  const Graph* graph = nullptr;
  NodeId operator()(UseId use) const { return graph->user(use); }
};

struct VertexIndex {
  using key_type = NodeId;
  using value_type = std::size_t;
  using reference = std::size_t;
  using category = boost::readable_property_map_tag;
  friend std::size_t get(VertexIndex /*map*/, NodeId node) { return node.index; }
};

struct Traits {
  using vertex_descriptor = NodeId;
  using edge_descriptor = UseId;
  using vertex_iterator = decltype(std::declval<const Graph&>().nodes().begin());
  using out_edge_iterator = EdgeIterator<next_out>;
  using in_edge_iterator = EdgeIterator<next_in>;
  using edge_iterator = EdgeIterator<next_edge>;
  using adjacency_iterator = boost::transform_iterator<Target, out_edge_iterator>;
  using directed_category = boost::bidirectional_tag;
  using edge_parallel_category = boost::allow_parallel_edge_tag;
  struct traversal_category : boost::bidirectional_graph_tag,
                              boost::adjacency_graph_tag,
                              boost::vertex_list_graph_tag,
                              boost::edge_list_graph_tag {};
  using vertices_size_type = std::size_t;
  using edges_size_type = std::size_t;
  using degree_size_type = std::size_t;

  static NodeId null_vertex() { return {}; }
};

template <class Iterator>
std::pair<Iterator, Iterator> starting_at(const Graph& graph, UseId first) {
  return {Iterator(graph, first), Iterator()};
}

template <class Iterator>
std::size_t length(const std::pair<Iterator, Iterator>& range) {
  return static_cast<std::size_t>(std::distance(range.first, range.second));
}

}  // namespace regraft::impl::bgl

template <>
struct boost::graph_traits<regraft::impl::Graph> : regraft::impl::bgl::Traits {};
template <>
struct boost::graph_traits<const regraft::impl::Graph> : regraft::impl::bgl::Traits {};

template <>
struct boost::property_map<regraft::impl::Graph, boost::vertex_index_t> {
  using type = regraft::impl::bgl::VertexIndex;
  using const_type = type;
};

namespace regraft::impl {

inline auto vertices(const Graph& graph) {
  return std::pair(graph.nodes().begin(), graph.nodes().end());
}
inline auto out_edges(NodeId node, const Graph& graph) {
  return bgl::starting_at<bgl::Traits::out_edge_iterator>(graph, bgl::first_out(graph, node));
}
inline auto in_edges(NodeId node, const Graph& graph) {
  return bgl::starting_at<bgl::Traits::in_edge_iterator>(graph, bgl::first_in(graph, node));
}
inline auto edges(const Graph& graph) {
  return bgl::starting_at<bgl::Traits::edge_iterator>(
      graph, bgl::first_edge(graph, *graph.nodes().begin()));
}
inline auto adjacent_vertices(NodeId node, const Graph& graph) {
  using Iterator = bgl::Traits::adjacency_iterator;
  const auto [first, last] = out_edges(node, graph);
  return std::pair(Iterator(first, {&graph}), Iterator(last, {&graph}));
}

inline NodeId source(UseId use, const Graph& graph) { return graph.definition(graph.value(use)); }
inline NodeId target(UseId use, const Graph& graph) { return graph.user(use); }

inline std::size_t num_vertices(const Graph& graph) { return graph.node_capacity(); }
inline std::size_t num_edges(const Graph& graph) { return bgl::length(edges(graph)); }
inline std::size_t out_degree(NodeId node, const Graph& graph) {
  return bgl::length(out_edges(node, graph));
}
inline std::size_t in_degree(NodeId node, const Graph& graph) {
  return bgl::length(in_edges(node, graph));
}
inline std::size_t degree(NodeId node, const Graph& graph) {
  return in_degree(node, graph) + out_degree(node, graph);
}

inline bgl::VertexIndex get(boost::vertex_index_t /*property*/, const Graph& /*graph*/) {
  return {};
}

}  // namespace regraft::impl
