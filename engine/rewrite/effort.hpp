// The search for the least effort at which a step fits.
#pragma once

#include <functional>

#include "rewrite/rule_set.hpp"

namespace regraft::impl {

using OfferListener = std::function<void(double threshold)>;
/// Rewrites copies with that effort, and tells whether no rule has raised an error.
using Rehearsal = std::function<bool(double effort, const OfferListener&)>;

/// From `lowest` up. Gives 1 if nothing less will do.
double least_effort(const RuleSet& rules, double lowest, const Rehearsal& suffices);

}  // namespace regraft::impl
