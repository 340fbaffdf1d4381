// Makes `regraft::Graph` a bidirectional Boost.Graph graph, with the host's own Boost. A vertex is
// a position in `Graph::nodes`, and an edge runs from a definition to a use.
#pragma once

#include <boost/graph/graph_traits.hpp>
#include <boost/graph/properties.hpp>
#include <boost/iterator/counting_iterator.hpp>
#include <boost/iterator/transform_iterator.hpp>
#include <boost/property_map/property_map.hpp>
#include <limits>
#include <utility>

#include "regraft/graph.hpp"

namespace regraft::impl {

struct EdgeTarget {
  std::size_t operator()(const Edge& edge) const { return edge.target; }
};

struct BoostTraits {
  using vertex_descriptor = std::size_t;
  using edge_descriptor = Edge;
  using vertex_iterator = boost::counting_iterator<std::size_t>;
  using edge_iterator = const Edge*;
  using out_edge_iterator = const Edge*;
  using in_edge_iterator = const Edge*;
  using adjacency_iterator = boost::transform_iterator<EdgeTarget, const Edge*>;
  using directed_category = boost::bidirectional_tag;
  using edge_parallel_category = boost::allow_parallel_edge_tag;
  struct traversal_category : boost::bidirectional_graph_tag,
                              boost::adjacency_graph_tag,
                              boost::vertex_list_graph_tag,
                              boost::edge_list_graph_tag {};
  using vertices_size_type = std::size_t;
  using edges_size_type = std::size_t;
  using degree_size_type = std::size_t;

  static std::size_t null_vertex() { return std::numeric_limits<std::size_t>::max(); }
};

inline std::pair<const Edge*, const Edge*> ends(std::span<const Edge> edges) {
  return {edges.data(), edges.data() + edges.size()};
}

}  // namespace regraft::impl

template <>
struct boost::graph_traits<regraft::Graph> : regraft::impl::BoostTraits {};
template <>
struct boost::graph_traits<const regraft::Graph> : regraft::impl::BoostTraits {};

template <>
struct boost::property_map<regraft::Graph, boost::vertex_index_t> {
  using type = boost::identity_property_map;
  using const_type = type;
};

namespace regraft {

inline std::size_t num_vertices(const Graph& graph) { return graph.nodes().size(); }
inline std::size_t num_edges(const Graph& graph) { return graph.edges().size(); }
inline std::size_t vertex(std::size_t position, const Graph& /*graph*/) { return position; }
inline std::size_t source(const Edge& edge, const Graph& /*graph*/) { return edge.source; }
inline std::size_t target(const Edge& edge, const Graph& /*graph*/) { return edge.target; }

inline auto vertices(const Graph& graph) {
  using Iterator = impl::BoostTraits::vertex_iterator;
  return std::pair(Iterator(0), Iterator(num_vertices(graph)));
}
inline auto edges(const Graph& graph) { return impl::ends(graph.edges()); }
inline auto out_edges(std::size_t at, const Graph& graph) {
  return impl::ends(graph.edges_from(at));
}
inline auto in_edges(std::size_t at, const Graph& graph) {
  return impl::ends(graph.edges_into(at));
}
inline auto adjacent_vertices(std::size_t at, const Graph& graph) {
  using Iterator = impl::BoostTraits::adjacency_iterator;
  const auto [first, last] = out_edges(at, graph);
  return std::pair(Iterator(first), Iterator(last));
}

inline std::size_t out_degree(std::size_t at, const Graph& graph) {
  return graph.edges_from(at).size();
}
inline std::size_t in_degree(std::size_t at, const Graph& graph) {
  return graph.edges_into(at).size();
}
inline std::size_t degree(std::size_t at, const Graph& graph) {
  return in_degree(at, graph) + out_degree(at, graph);
}

inline boost::identity_property_map get(boost::vertex_index_t /*tag*/, const Graph& /*graph*/) {
  return {};
}
inline std::size_t get(boost::vertex_index_t /*tag*/, const Graph& /*graph*/, std::size_t at) {
  return at;
}

}  // namespace regraft
