// The content of one graph file.
#pragma once

#include <algorithm>
#include <boost/container/stable_vector.hpp>
#include <memory>
#include <string_view>
#include <vector>

#include "ir/dialects.hpp"
#include "ir/graph.hpp"

namespace regraft::impl {

struct Module {
  /// Owns the operators that the graphs point to.
  std::shared_ptr<const Dialects> dialects;
  /// What the file itself declares, in its order, so that printing keeps even the unused ones.
  std::vector<const WordDeclaration*> words;
  std::vector<const Operator*> operators;
  /// A graph that another names as `@name` comes before it. Rules may add one, and no other
  /// moves then.
  boost::container::stable_vector<Graph> graphs;
  /// The highest number of an unknown size, or 0 until one is needed.
  std::uint64_t unknown_sizes = 0;

  /// Its nodes and values have the same ids.
  Module copy() const {
    Module other{dialects, words, operators};
    for (const Graph& graph : graphs) other.graphs.emplace_back(graph);
    return other;
  }

  const Graph* find_graph(std::string_view name) const {
    const auto found = std::ranges::find_if(
        graphs, [name](const Graph& graph) { return graph.header().name == name; });
    return found == graphs.end() ? nullptr : &*found;
  }
};

}  // namespace regraft::impl
