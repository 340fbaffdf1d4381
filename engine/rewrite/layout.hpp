// The graph of the layout stage: a module's parameters alone, whose tags reach all its graphs.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "ir/module.hpp"

namespace regraft::impl {

class Layout {
 public:
  struct Parameter {
    Graph* graph;
    NodeId node;
  };

  explicit Layout(Module& module);

  /// A graph with one node for each of the module's parameters.
  Graph extract() const;
  /// The module's nodes for a node of such a graph.
  std::span<const Parameter> originals(const Graph& layout, NodeId node) const;
  /// Gives them that node's tags.
  void publish(const Graph& layout, NodeId node) const;

 private:
  const Module& module_;
  std::map<std::string, std::vector<Parameter>> by_name_;
};

}  // namespace regraft::impl
