// Goes through one graph in its order, and finds what the ranks hold for each value.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "proof/calls.hpp"
#include "proof/facts.hpp"
#include "proof/meetings.hpp"
#include "proof/sorted_rows.hpp"

namespace regraft::impl::proof {

/// What the followers of the original and of all stages have in common.
struct Proof {
  Domain domain;
  Calls calls{domain};
  SortedRows sorted_rows{domain};
  Suspects suspects{domain};
  Meetings meetings;
};

/// A node that ends the proof at once.
struct Stopped {
  Doubt doubt;
  bool in_original;
};

class Follower {
 public:
  /// A class of hidden state, and the device whose it is.
  using StateName = std::pair<std::string, std::string>;
  struct End {
    NodeId node;
    Traced value;
  };
  /// What joins the sum that a rank keeps for a parameter from step to step.
  struct Deferred {
    std::string name;
    End term;
    /// Whether the sum is taken away too.
    bool taken;
    /// A factor that only the node's result has, by which that is known at the parameter's
    /// gradient.
    Scale mark;
  };

  Follower(Proof& proof, Facts& facts, const Graph& graph, std::size_t stage = 0,
           Axis next_loop = kOutermostLoop);

  const Graph& graph() const { return graph_; }
  Facts& facts() const { return facts_; }
  Site site(NodeId node) const { return {stage_, {&graph_, node}}; }

  /// Each parameter and input needs this before `advance`.
  void give(ValueId value, Traced content);
  /// The nodes from this index on were made by rules, which may have stated any types for them.
  void check_types_from(std::size_t index) { first_made_ = index; }
  /// Goes on until the end, or gives the node at which it must wait for another stage, and why.
  std::optional<Doubt> advance();
  /// What a meaning gives in which `value` stands for `content`.
  Placed interpret_with(const Term& meaning, ValueId value, const Placed& content);
  /// Empty for a value that is no tensor.
  Shape shape_of(ValueId value);

  /// The value as it is now, after any writes to its storage.
  const Traced& read(ValueId value);
  bool written(ValueId value) const;
  const std::vector<End>& outputs() const { return outputs_; }
  const std::map<ValueId, End>& gradients() const { return gradients_; }
  const std::vector<Deferred>& deferred() const { return deferred_; }
  /// Only the hidden state that a node has changed.
  const std::map<StateName, Traced>& states() const { return states_; }
  Traced state(const StateName& name);

 private:
  struct Held {
    Traced traced = {};
    /// How many of the graph's writes it has seen.
    std::size_t writes = 0;
  };
  struct Write {
    ValueId storage, target;
    Traced content;
  };
  /// One node, while its meaning is read.
  struct Visit {
    NodeId node;
    std::size_t depth = 0;
    /// The result whose meaning this is.
    std::size_t result = 0;
    /// They take the place of the operator's own.
    Term axes = Unknown();
    /// What a meaning changes about the call itself.
    std::function<void(Invocation&)> adjust = {};
    /// The results of the call itself, once a meaning has asked for them.
    std::optional<std::vector<Placed>> called = {};
    /// What came from other stages, or from the body of a loop.
    std::vector<Traced> received = {};
    std::size_t collectives = 0;
  };
  class Reader;

  void visit(NodeId node, std::size_t depth);
  void follow_call(NodeId node, std::size_t depth);
  void check_types(NodeId node);
  std::vector<Placed> follow_plain_call(Visit& visit);
  Invocation invocation(const Visit& visit);
  Invocation::Literal literal(const Term& argument);
  void define(const Visit& visit, std::vector<Placed> results);
  Traced traced(const Visit& visit, Placed placed);
  std::string describe_operands(NodeId node);
  StateName state_name(const std::string& name, const std::string& device);
  Held& held(ValueId value);
  ValueId storage_of(ValueId value) const;
  /// Names the views that lead from its storage to the value, and says whether none may be a copy.
  std::pair<TermId, bool> path_to(ValueId value);
  Extent extent(const Term& size);

  Placed interpret(const Term& meaning, Visit& visit);

  Proof& proof_;
  Domain& domain_;
  Facts& facts_;
  const Graph& graph_;
  std::size_t stage_;
  Axis next_loop_;
  NodeId next_;
  std::size_t first_made_ = SIZE_MAX;
  std::vector<Held> values_;
  std::vector<Write> writes_;
  std::map<StateName, Traced> states_;
  /// How many it has joined that span the stages.
  std::size_t collectives_ = 0;
  std::vector<End> outputs_;
  std::map<ValueId, End> gradients_;
  std::vector<Deferred> deferred_;
};

}  // namespace regraft::impl::proof
