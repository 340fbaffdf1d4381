// Which values share storage, and what happens to that storage.
//
// Sharing follows the alias labels in operators' signatures. Distinct parameters and inputs are
// taken to be distinct storage. Answers are computed on demand and remembered, so whoever edits the
// graph must report each edit, which forgets only the answers that it touches.
#pragma once

#include <boost/unordered/unordered_map.hpp>
#include <span>
#include <utility>
#include <vector>

#include "ir/graph.hpp"

namespace regraft::impl {

class AliasAnalysis {
 public:
  explicit AliasAnalysis(const Graph& graph) : graph_(graph) {}

  /// The value that may own the storage of `value`.
  ValueId base(ValueId value) { return roots(value).possible; }
  /// Whether both certainly share storage. An operator that only sometimes copies breaks the chain.
  bool same(ValueId a, ValueId b) { return roots(a).certain == roots(b).certain; }
  /// Whether the storage came from the caller, as a parameter, an input or a constant.
  bool external(ValueId value) {
    return graph_.op(graph_.definition(base(value))).role != Role::call;
  }

  /// All values that may share the storage of `value`, itself included, in execution order.
  std::vector<ValueId> aliases(ValueId value);
  /// The uses of all those values, in no particular order.
  std::vector<UseId> uses(ValueId value);

  // Among those uses, the ones that do each thing. They are valid until the next edit.

  /// In execution order.
  std::span<const UseId> writes(ValueId value);
  std::span<const UseId> releases(ValueId value);
  /// As an output or a gradient.
  std::span<const UseId> escapes(ValueId value) { return summary(value).escapes; }

  /// One for each operator that is `strided`.
  std::span<const UseId> strided_uses(ValueId value);

  /// After the node was inserted or moved, and before it is erased.
  void touched(NodeId node);
  /// After the use turned away from `before`.
  void redirected(UseId use, ValueId before);

  /// The work that its answers have taken since this was last asked.
  std::size_t take_steps() { return std::exchange(steps_, 0); }

 private:
  struct Roots {
    ValueId possible, certain;
  };
  struct Summary {
    std::vector<UseId> writes, releases, escapes, strided;
  };

  Roots roots(ValueId value);
  const Summary& summary(ValueId value);
  bool notable(UseId use) const;
  /// Calls `visit` with each use of `value` and of its views, and theirs.
  void walk(ValueId value, const auto& visit);

  const Graph& graph_;
  /// Only of views, and indexed by value.
  std::vector<Roots> roots_;
  boost::unordered_map<ValueId, Summary> summaries_;
  std::size_t steps_ = 0;
};

}  // namespace regraft::impl
