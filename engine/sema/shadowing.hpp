// Finds rules that an earlier rule leaves nothing to do.
#pragma once

#include <span>
#include <vector>

#include "eval/program.hpp"

namespace regraft::impl {

/// A warning for each rule whose every match is also a match of an earlier one without conditions.
std::vector<Fault> find_hidden_rules(std::span<const Rule* const> rules);

}  // namespace regraft::impl
