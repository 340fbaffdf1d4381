// Finds the few rules that can match at a node, in one walk that all the rules share.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <span>
#include <vector>

#include "eval/program.hpp"
#include "ir/graph.hpp"

namespace regraft::impl {

/// A trie over chains of operators. Each rule is filed under the longest chain in its pattern, from
/// the root down through one argument at a time, and under each variant that an alternative or a
/// commutative operator allows. So a node is never tried against a rule whose chain it lacks.
class RuleIndex {
 public:
  explicit RuleIndex(std::span<const Rule* const> rules);

  /// Replaces `found` with the positions of the candidate rules, in increasing order.
  void find(const Graph& graph, NodeId node, std::vector<std::uint32_t>& found) const;

  /// How many operators deep the deepest pattern is.
  std::size_t depth() const { return depth_; }

 private:
  using StateId = std::uint32_t;
  struct State {
    std::vector<std::uint32_t> rules;
    /// The arguments that have edges.
    std::vector<std::uint32_t> parameters;
  };
  /// An argument of the operator above, and the operator that defines it.
  struct Link {
    std::uint32_t parameter, op;
  };
  using Chain = std::vector<Link>;

  static std::vector<Chain> chains(std::span<const Step> steps, Slot slot);
  static std::uint64_t key(StateId state, Link link);
  void add(const Chain& chain, std::uint32_t rule);
  void visit(const Graph& graph, NodeId node, StateId state,
             std::vector<std::uint32_t>& found) const;

  /// The first state holds the rules that match any operator.
  std::vector<State> states_{1};
  /// By the root's operator id, with 0 for none.
  std::vector<StateId> roots_;
  boost::unordered_flat_map<std::uint64_t, StateId> edges_;
  std::size_t depth_ = 0;
};

}  // namespace regraft::impl
