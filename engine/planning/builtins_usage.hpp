// Functions on memory and time. Some answer for this rank's own sizes, and then may not decide
// about collectives. The others answer alike on all ranks.
#pragma once

#include "eval/builtins.hpp"

namespace regraft::impl {

std::span<const Builtin> usage_builtins();

}  // namespace regraft::impl
