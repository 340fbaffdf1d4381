// Builds a module node by node, with the checks that reading its file would make.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rewrite/rule_set.hpp"

namespace regraft::impl {

struct NewNode {
  std::string op;
  List arguments = {};
  std::map<std::string, Term> named = {};
  /// Of the results. By default the dialect infers them.
  std::optional<List> types = {};
  /// For the results, of which the last serves all that follow. One that is taken gets a number.
  std::vector<std::string> names = {};
  std::map<std::string, Term> tags = {};
};

/// A call that throws an `Error` has changed nothing.
class ModuleBuilder {
 public:
  ModuleBuilder(std::shared_ptr<const RuleSet> rules, Graph::Header first);
  ModuleBuilder(const ModuleBuilder&) = delete;
  ModuleBuilder& operator=(const ModuleBuilder&) = delete;
  ~ModuleBuilder();

  /// Takes one declaration of an operator, as a graph file has it.
  void declare(std::string line);
  NodeId add(const NewNode& node);
  /// Verifies the graph and starts another, whose nodes may name the earlier ones.
  void next_graph(Graph::Header header);
  /// The verified graphs so far.
  Module finish() const;

  /// The graph under construction. It outlives `next_graph` for those who hold it.
  std::shared_ptr<const Graph> graph() const;
  const Dialects& dialects() const { return *dialects_; }

 private:
  class Draft;

  std::shared_ptr<const RuleSet> rules_;
  std::shared_ptr<Dialects> dialects_;
  Module done_;
  std::unique_ptr<Draft> draft_;
};

/// Throws if the term names a graph that the module lacks.
void require_known_graphs(const Term& term, const Module* module);

}  // namespace regraft::impl
