// The one door between the public classes and the engine's own.
#pragma once

#include <mutex>

#include "ir/module.hpp"
#include "ir/text.hpp"
#include "regraft/rule_set.hpp"

namespace regraft {

struct Term::Data {
  impl::Term term;
  /// That of the values and nodes in it, and null if there are none.
  std::shared_ptr<const impl::Graph> graph;
};

struct Graph::Data {
  /// Made when first asked for, so that reading, rewriting and printing pay nothing for it.
  struct Index {
    std::vector<Node> nodes;
    std::vector<std::size_t> positions;  // by id
    std::vector<Edge> by_target, by_source;
  };
  const Index& index() const;

  std::shared_ptr<const impl::Module> module;
  std::size_t number = 0;
  mutable std::once_flag indexed = {};
  mutable Index made = {};
};

}  // namespace regraft

namespace regraft::impl {

/// It shares the ownership of the graph's module, except in a call of a native function.
using GraphHandle = std::shared_ptr<const Graph>;

template <class... Parts>
[[noreturn]] void misuse(const Parts&... parts) {
  throw Error({.message = concat(parts...)});
}

struct Access {
  static regraft::Value wrap(GraphHandle graph, ValueId id) {
    return handle<regraft::Value>(std::move(graph), id.index);
  }
  static regraft::Node wrap(GraphHandle graph, NodeId id) {
    return handle<regraft::Node>(std::move(graph), id.index);
  }
  static regraft::Term wrap(const GraphHandle& graph, const Term& term);
  static regraft::Graph wrap(std::shared_ptr<const Module> module, std::size_t number);

  /// Throws if the term holds a value or a node that is not in `graph`.
  static const Term& unwrap(const regraft::Term& term, const Graph& graph);
  static const Module& module(const regraft::Graph& graph) { return *graph.data_->module; }
  static const Graph& unwrap(const regraft::Graph& graph) {
    return module(graph).graphs[graph.data_->number];
  }
  static const std::shared_ptr<const RuleSet>& unwrap(const regraft::RuleSet& rules) {
    return rules.rules_;
  }
  static const GraphHandle& owner(const auto& handle) { return handle.graph_; }
  static std::uint32_t index(const auto& handle) { return handle.index_; }

 private:
  template <class Handle>
  static Handle handle(GraphHandle graph, std::uint32_t index) {
    Handle made;
    made.graph_ = std::move(graph);
    made.index_ = index;
    return made;
  }
};

}  // namespace regraft::impl
