// The elements of small values, as far as they are known ahead of time. They come from constants,
// from the dialects' `holds`, which can tell of sizes, and from the host, which can run a call.
#pragma once

#include <span>

#include "edit/derived.hpp"
#include "edit/oracle.hpp"
#include "eval/evaluator.hpp"

namespace regraft::impl {

class Elements {
 public:
  /// No computed value with more elements is looked into.
  static constexpr std::int64_t kMost = 256;

  /// `rules` is indexed by operator id.
  Elements(EvalContext context, std::span<const TypeRule> rules, const Oracle& oracle);
  Elements(const Elements&) = delete;
  Elements& operator=(const Elements&) = delete;

  /// A flat list of numbers, sizes and unknowns, or unknown.
  Term of(ValueId value);
  /// What a new constant of that type holds for the given list, by the dialect's `holds`. Throws a
  /// `Refusal` if it has no room for an item.
  Term stored(const Operator& constant, const Term& given, const Term& type) const;
  void forget(NodeId node) { known_.forget(node); }

 private:
  std::optional<Term> evident(ValueId value) const;
  Term from_dialect(ValueId value) const;
  Term from_host(ValueId value);

  EvalContext context_;
  const Graph& graph_;
  std::span<const TypeRule> rules_;
  const Oracle& oracle_;
  Derived known_{graph_};
};

}  // namespace regraft::impl
