// Spells out why a condition does not hold: the part at fault, and the values in it.
#pragma once

#include <string>
#include <vector>

#include "eval/evaluator.hpp"

namespace regraft::impl {

/// The first operand of a chain of `and` that does not hold, or else the condition itself.
const Code& culprit(const Code& condition, Evaluator& evaluator, Frame frame);

/// Lines such as "shape(x)[0] is s0", each indented under the expression that it is part of.
std::vector<std::string> evidence(const Code& code, const Graph& graph, Evaluator& evaluator,
                                  Frame frame);

/// A term as a reader of the graph would know it. A long one is cut short.
std::string shown(const Graph& graph, const Term& term);

}  // namespace regraft::impl
