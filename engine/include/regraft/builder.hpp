// Building graphs without going through text.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "regraft/rule_set.hpp"

#pragma GCC visibility push(default)
namespace regraft {

struct NodeOptions {
  /// Arguments by name.
  std::map<std::string, Term> named = {};
  /// Of the results. By default the dialect infers them.
  std::optional<std::vector<Term>> types = {};
  /// For the results. A name that is taken gets a number.
  std::string name = {};
  /// A replacement inherits them, so they can hold the host's own ids.
  Tags tags = {};
};

/// Adds nodes in execution order. A call that throws an `Error` has changed nothing.
class Builder {
 public:
  explicit Builder(const RuleSet& rules, const std::string& graph_name = "main");
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder();

  /// `op` is any name that `Node::op` gives.
  Node add(const std::string& op, const std::vector<Term>& arguments,
           const NodeOptions& options = {});
  /// The same for an operator with one result.
  Value call(const std::string& op, const std::vector<Term>& arguments,
             const NodeOptions& options = {});
  Value input(const Term& type, const std::string& name = {});
  /// Adds the `return`.
  void output(const std::vector<Term>& values);

  /// Verifies the graph and starts another, whose nodes may name the earlier ones as `@name`.
  void next_graph(const std::string& name);
  /// Verifies the graph and gives it. The builder then takes no more calls.
  Graph finish();

 private:
  class [[gnu::visibility("hidden")]] State;
  State& state() const;
  std::unique_ptr<State> state_;
};

}  // namespace regraft
#pragma GCC visibility pop
