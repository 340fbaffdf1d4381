// Carries a change of type or of strides down the graph, as far as it shows. Each user on the way
// must accept it, and it must die out before it reaches the caller.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "edit/journal.hpp"
#include "edit/workspace.hpp"

namespace regraft::impl {

/// An operand that is no longer what its user was typed for.
struct Disturbance {
  UseId use;
  /// Else only its strides differ.
  bool of_type;
};

/// Calls `set_type` for each result that changes. Throws a `Refusal`.
void infer_again(Workspace& workspace, const Journal& journal,
                 std::span<const Disturbance> disturbances,
                 const std::function<void(ValueId, const Term&)>& set_type);

}  // namespace regraft::impl
