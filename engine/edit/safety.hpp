// What no rule can break. Each check throws a `Refusal`.
//
// An edit is checked against the graph just before it is made. What can only be judged from the
// finished firing is checked by `check_outcome`.
#pragma once

#include <span>
#include <vector>

#include "edit/journal.hpp"
#include "edit/workspace.hpp"

namespace regraft::impl {

class Safety {
 public:
  Safety(Workspace& workspace, const Journal& journal, const Observations& observations)
      : graph_(workspace.graph),
        aliasing_(workspace.aliasing),
        stride_reach_(workspace.stride_reach),
        typing_(workspace.typing),
        work_limit_(workspace.work_limit),
        journal_(journal),
        observations_(observations) {}

  /// What the users of a replacement have yet to accept.
  enum class Difference : std::uint8_t { none, strides, type };

  /// Before `uses`, which are all of the uses of `old` if `whole`, turn to `replacement`.
  Difference check_substitution(ValueId old, std::span<const UseId> uses, ValueId replacement,
                                bool whole) const;
  /// Before `node` moves to just before `position`.
  void check_move(NodeId node, NodeId position) const;
  /// After `copy` was made from `original`.
  void check_copy(NodeId original, NodeId copy) const;
  void check_outcome() const;
  /// Whether this rank's own sizes have moved a collective or a wait.
  bool lets_ranks_diverge() const;

 private:
  bool keeps_type(ValueId old, std::span<const UseId> uses, ValueId replacement) const;
  bool keeps_strides(ValueId old, std::span<const UseId> uses, ValueId replacement) const;
  bool rests_on_strides(std::span<const UseId> uses) const;
  void check_sharing(ValueId old, ValueId replacement, bool whole) const;
  void check_inputs_unchanged(NodeId reader, NodeId site) const;
  void check_unwritten(ValueId value, NodeId from, NodeId to) const;
  void check_layout_is_fixed(ValueId value) const;
  void check_no_overlap(UseId write) const;
  /// The node after which a use is over: its user, or that one's wait.
  NodeId last_reader(UseId use) const;
  void check_placement(NodeId node) const;
  void check_lifetime(ValueId value) const;
  void check_writes(std::span<const NodeId> nodes, std::span<const NodeId> others) const;
  void check_effects() const;
  void check_retyped_uses() const;
  void check_ranks_agree(NodeId collective) const;
  /// Whether an output or a gradient may have an element in common with the value.
  bool escapes(ValueId value) const;

  /// As `between` and `depends_on`, and they account for the way.
  std::vector<NodeId> crossed(NodeId a, NodeId b) const;
  bool follows_from(NodeId node, NodeId source) const;

  bool stays(NodeId node) const { return !journal_.is_doomed(node); }
  std::string name(NodeId node) const { return describe(graph_, node); }
  std::string name(ValueId value) const { return name(graph_.definition(value)); }

  const Graph& graph_;
  AliasAnalysis& aliasing_;
  StrideReach& stride_reach_;
  Typing& typing_;
  WorkLimit& work_limit_;
  const Journal& journal_;
  const Observations& observations_;
};

}  // namespace regraft::impl
