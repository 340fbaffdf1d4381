// Proves that a stream program gives one result however its streams interleave.
#pragma once

#include <optional>
#include <string>

#include "streams/stream_program.hpp"

namespace regraft::impl::runtime {

/// The first race, read before its wait, or reuse of memory before its last use has completed.
std::optional<std::string> find_hazard(const Graph& graph, const StreamProgram& program);

}  // namespace regraft::impl::runtime
