// Hands what is known of outer values down to the nested graphs that capture them.
#pragma once

#include <cstddef>
#include <functional>

#include "edit/workspace.hpp"

namespace regraft::impl {

/// Calls `visit` with the index of each workspace. Captured graphs come last, each after those that
/// name it. One that a single node names then knows what that node gives it.
void visit_outer_first(Workspaces& workspaces, const std::function<void(std::size_t)>& visit);

}  // namespace regraft::impl
