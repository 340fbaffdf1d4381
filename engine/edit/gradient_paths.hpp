// Before differentiation, a replacement must pass its gradient to where the old value did.
//
// Only the host knows its operators' derivatives, and it says just which operands get a gradient.
// Whether that is the same number is the rule's claim.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "edit/journal.hpp"
#include "edit/workspace.hpp"

namespace regraft::impl {

/// A rule that `changes` this class means to give other gradients.
inline constexpr std::string_view kGradients = "gradients";

/// How a host will differentiate a graph.
struct Differentiation {
  /// The names of the parameters and inputs that take a gradient.
  std::set<std::string, std::less<>> learned;
  /// The operands to which a call's result passes its gradient, by their positions among the values
  /// in the arguments.
  std::function<std::vector<std::size_t>(const Graph&, ValueId)> receivers;
};

class GradientPaths {
 public:
  GradientPaths(Workspace& workspace, const Journal& journal, const Differentiation& host)
      : workspace_(workspace), graph_(workspace.graph), journal_(journal), host_(host) {}

  /// Before uses of `old` turn to `replacement`. Throws a `Refusal`.
  void check_substitution(ValueId old, ValueId replacement);

 private:
  void check_copy_stays(ValueId old, ValueId replacement);
  /// The slots through which the value's gradient goes on. Valid until the next call.
  std::span<const UseId> exits(ValueId value);
  /// Whether its gradient would reach anything that is learned.
  bool takes_gradient(ValueId value);

  Workspace& workspace_;
  const Graph& graph_;
  const Journal& journal_;
  const Differentiation& host_;
  boost::unordered_flat_map<ValueId, std::vector<UseId>> exits_;
};

}  // namespace regraft::impl
