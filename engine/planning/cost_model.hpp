// What the dialects' formulas, or a profile, say that nodes cost.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <span>
#include <string>

#include "analysis/usage.hpp"
#include "eval/evaluator.hpp"
#include "planning/conditions.hpp"

namespace regraft::impl {

/// The formulas of the dialects.
struct Formulas {
  /// Indexed by operator id.
  std::vector<TypeRule> by_operator;
  /// `default_cost(moved, result)`, `resident_bytes(parameter)` and `planned(collective)`, if a
  /// dialect defines them.
  const Function* default_cost = nullptr;
  const Function* resident_bytes = nullptr;
  const Function* planned = nullptr;
};

/// The signature with no index on its devices, as in `f32[2]@npu`, so that it serves every rank.
std::string without_device_indices(std::string_view signature);

class CostModel final : public Prices {
 public:
  CostModel(const Formulas& formulas, const Module& module, const Conditions& conditions,
            int depth = 0)
      : formulas_(formulas), module_(module), conditions_(conditions), depth_(depth) {}

  std::optional<std::int64_t> bytes(const Term& type) override;
  std::optional<NodeCost> cost(const Graph& graph, NodeId node) override;
  /// What a parameter takes all the time, with its optimizer's state.
  std::optional<std::int64_t> resident(const Graph& graph, NodeId parameter);
  /// For a run of the nested graph on inputs of these types: its seconds, the most bytes that it
  /// holds beside those inputs, and the types of its outputs. Unknown if a size is.
  Term trial(const Graph& body, const List& inputs) const;
  /// The size with the numbers that its symbols stand for.
  std::optional<std::int64_t> number(const Term& size) const;
  /// How a profile names the call: its operator, and its arguments with types for values.
  std::string signature(const Graph& graph, NodeId node) const;

 private:
  /// The term with numbers for symbols, and the types of values in their place, or unknown.
  Term concrete(const Graph& graph, const Term& term) const;
  bool planned(const Graph& graph, NodeId collective) const;
  std::optional<double> apply(const Graph& graph, const Code& code, List frame, std::size_t size);

  const Formulas& formulas_;
  const Module& module_;
  const Conditions& conditions_;
  /// How many graphs lie around those that it prices.
  int depth_;
  /// By the identity of a type, which its graph keeps alive.
  boost::unordered_flat_map<const void*, std::optional<std::int64_t>> bytes_;
};

}  // namespace regraft::impl
