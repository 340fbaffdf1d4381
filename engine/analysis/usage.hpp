// The memory and the time that one graph uses, at each position.
//
// Storage is live from its definition to the last use of any view of it, as the executor has it.
// Inputs, outputs and gradients are the caller's, and stay to the end. Parameters are left out, as
// they belong to the whole step. Nothing is computed before the first question. From then on,
// whoever edits the graph must report each edit, and the next question books again only the storage
// that the edits have touched.
#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "analysis/alias_analysis.hpp"
#include "analysis/prefix_sum_tree.hpp"

namespace regraft::impl {

/// For all storage of a graph together, so that no sum can overflow.
inline constexpr std::int64_t kMostBytes = std::int64_t{1} << 56;

struct NodeCost {
  /// On the device, and for a collective also on the link.
  double seconds = 0, link_seconds = 0;
  /// Bytes that it needs until it is finished, beside its operands and results.
  std::int64_t scratch = 0;
  /// It is a collective whose buffers the ranks plan together, as their sizes are the same on all.
  bool planned = false;
};

/// These give nothing where a size is not known.
class Prices {
 public:
  virtual ~Prices() = default;
  virtual std::optional<std::int64_t> bytes(const Term& type) = 0;
  virtual std::optional<NodeCost> cost(const Graph& graph, NodeId node) = 0;
};

class Usage {
 public:
  /// Bytes that are taken at `first` and given back after `last`, or never if that is absent.
  struct Span {
    NodeId first, last;
    std::int64_t bytes;
    bool buffer;
  };

  Usage(const Graph& graph, AliasAnalysis& aliasing, Prices& prices)
      : graph_(graph), aliasing_(aliasing), prices_(prices), sums_(graph) {}

  const Graph& graph() const { return graph_; }
  const PrefixSumTree& sums();
  const std::optional<NodeCost>& cost(NodeId node);
  /// Of the node's own storage.
  std::span<const Span> spans(NodeId node);
  /// The highest level from `first` to `last`, both included. An absent end is open.
  std::int64_t peak(Level Entry::* level, NodeId first, NodeId last);

  /// Whether one rank's own sizes have moved a collective or a wait, so that the ranks' buffers
  /// may differ.
  bool diverged = false;

  /// After the node was inserted, moved or retyped.
  void touched(NodeId node);
  /// Before the node is moved or erased.
  void leaving(NodeId node);
  /// After the use turned away from `before`.
  void redirected(UseId use, ValueId before);

 private:
  struct Flow {
    std::int64_t taken = 0, given = 0;
  };
  struct Account {
    /// Of the node's own storage.
    boost::container::small_vector<Span, 1> spans;
    /// Of all spans that start or end at the node.
    Flow buffers, rest;
    std::optional<NodeCost> cost;
    bool priced = false, stale = false, unposted = false;
  };

  Account& account(NodeId node);
  void mark_stale(NodeId node);
  void mark_unposted(NodeId node);
  void mark_operands(NodeId node);
  void book(NodeId node);
  void transfer(const Span& span, std::int64_t sign);
  std::optional<Span> span_of(ValueId owner);
  bool planned(NodeId node);
  NodeId first_wait(NodeId start) const;
  Entry entry_of(NodeId node);

  const Graph& graph_;
  AliasAnalysis& aliasing_;
  Prices& prices_;
  PrefixSumTree sums_;
  bool open_ = false;
  std::int64_t booked_ = 0;
  /// Indexed by node.
  std::vector<Account> accounts_;
  /// The nodes whose spans, and those whose entries in the tree, are out of date.
  std::vector<NodeId> stale_, unposted_;
};

}  // namespace regraft::impl
