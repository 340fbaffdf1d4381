// Only an effort that takes one more offer is worth a rehearsal, so the search bisects the offers.
// Taking one can bring others about, and each rehearsal adds those that it meets.
#include "rewrite/effort.hpp"

#include <iterator>
#include <set>

#include "planning/offers.hpp"

namespace regraft::impl {
namespace {

/// For rules that read `effort()` as a number, and so may change anywhere.
constexpr int kEvenSteps = 1024;
constexpr int kMostRehearsals = 40;

}  // namespace

double least_effort(const RuleSet& rules, double lowest, const Rehearsal& suffices) {
  std::set<double> steps;
  const OfferListener note = [&steps](double threshold) { steps.insert(threshold); };
  if (suffices(lowest, note)) return lowest;
  if (rules.has_offers && lowest == 0) {
    lowest = kLeastEffort;
    if (suffices(lowest, note)) return lowest;
  }
  for (int i = 1; rules.asks_effort && i < kEvenSteps; ++i)
    note(static_cast<double>(i) / kEvenSteps);
  double enough = 1;
  for (int tried = 0; tried < kMostRehearsals; ++tried) {
    std::erase_if(steps, [&](double step) { return step <= lowest || step >= enough; });
    if (steps.empty()) break;
    const double middle = *std::next(steps.begin(), std::ssize(steps) / 2);
    (suffices(middle, note) ? enough : lowest) = middle;
  }
  return enough;
}

}  // namespace regraft::impl
