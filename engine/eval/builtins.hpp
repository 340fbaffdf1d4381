// The functions that the rule language provides. docs/rules.md lists them for users.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "eval/sort.hpp"
#include "ir/module.hpp"

namespace regraft::impl {

class CostModel;
class WorkLimit;
class StepMemoryModel;
class AliasAnalysis;
class ValueNumbering;
class Usage;

/// What a rule has relied on, beyond the nodes that its patterns matched.
struct Observations {
  /// The values whose sizes it has read.
  std::vector<ValueId> sizes;
  /// The nodes whose results it takes to be what they computed.
  std::vector<NodeId> nodes;
  /// The last function whose answer followed from this rank's own sizes, if there was one.
  std::string_view local;
  /// How far an ordered rule has come, from 0 to below 1.
  double turn = 0;
  /// Whether the planner takes the offer of the match at hand.
  bool accepted = true;
};

/// What a function may look at. The pointers are null only where the graph has no values.
struct EvalContext {
  const Graph& graph;
  const Dialects& dialects;
  const Module* module = nullptr;
  AliasAnalysis* aliasing = nullptr;
  ValueNumbering* value_numbering = nullptr;
  Usage* usage = nullptr;
  StepMemoryModel* memory_model = nullptr;
  const CostModel* cost_model = nullptr;
  /// A list of sizes, or unknown.
  std::function<Term(ValueId)> strides = {};
  std::function<Term(NodeId)> axes = {};
  /// A flat list, some of whose items may be unknown, or unknown.
  std::function<Term(ValueId)> elements = {};
  /// The value's type, with all that its operands now tell of it.
  std::function<Term(ValueId)> inferred_type = {};
  /// For a captured input, the tags of the value that it is in the graph around.
  std::function<Tags(ValueId)> outer_tags = {};
  Observations* observations = nullptr;
  WorkLimit* work_limit = nullptr;
};

/// An argument of the wrong sort, which is a mistake in the rule. A question that merely has no
/// answer for this graph, such as the first size of a scalar, gives unknown instead.
struct Misuse : std::runtime_error {
  Misuse(std::string_view wanted, const Term& given, const Graph& graph);
};

/// The arguments of one call, with checked accessors that throw `Misuse`.
class Call {
 public:
  Call(const EvalContext& context, std::span<const Term> arguments)
      : context_(context), arguments_(arguments) {}

  const EvalContext& context() const { return context_; }
  const Graph& graph() const { return context_.graph; }
  std::span<const Term> arguments() const { return arguments_; }
  const Term& operator[](std::size_t index) const { return arguments_[index]; }
  const List& list(std::size_t index) const;
  const std::string& text(std::size_t index) const;
  ValueId value(std::size_t index) const;
  NodeId node(std::size_t index) const;
  /// Notes that the answer depends on the sizes of the values in an argument.
  void reads_sizes(const Term& argument) const;
  /// Accounts for work that the sizes of the arguments and of the answer do not show.
  void spend(std::size_t steps) const;

 private:
  const EvalContext& context_;
  std::span<const Term> arguments_;
};

struct Builtin {
  static constexpr std::size_t kMostArguments = 3;

  std::string_view name;
  std::array<Sort, kMostArguments> parameters;
  Sort result;
  Term (*apply)(const Call&);
  /// It is called even with an unknown argument. Otherwise that makes the result unknown.
  bool takes_unknown = false;
  /// It does not go through the list that it is given.
  bool peeks = false;

  std::size_t arity() const {
    return static_cast<std::size_t>(std::ranges::find(parameters, 0) - parameters.begin());
  }
};

std::span<const Builtin> arithmetic_builtins();
std::span<const Builtin> list_builtins();
std::span<const Builtin> type_builtins();
std::span<const Builtin> graph_builtins();

/// The node that a term stands for: a node itself, a value's definition or a use's user. Absent
/// for any other term.
inline NodeId node_of(const Graph& graph, const Term& term) {
  if (const auto* value = term.get<ValueId>()) return graph.definition(*value);
  if (const auto* use = term.get<UseId>()) return graph.user(*use);
  return term.is<NodeId>() ? term.as<NodeId>() : NodeId();
}

/// How rules see a node: as its result if it has exactly one, else as the node.
inline Term handle(const Graph& graph, NodeId node) {
  return graph.result_count(node) == 1 ? Term(graph.result(node)) : Term(node);
}

/// The size that a value of the type `int<size>` holds. Any other term is returned as it is.
Term known_size(const Graph& graph, const Term& term);

/// Enough for a number that has been rounded to 32 bits.
inline constexpr double kDefaultTolerance = 1e-6;

// Truth has three values: true, false, and unknown for what cannot be proved either way.

Term equal(const Graph& graph, const Term& a, const Term& b);
/// Whether two numbers differ by at most `tolerance` times the larger.
Term close(const Graph& graph, const Term& a, const Term& b, double tolerance);
Term both(const Term& a, const Term& b);
Term either(const Term& a, const Term& b);
/// Returns the term, or throws `Misuse` if it is not a truth value.
Term truth(const Graph& graph, const Term& term);

}  // namespace regraft::impl
