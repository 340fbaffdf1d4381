#include "sema/shadowing.hpp"

#include <algorithm>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

/// Tries to imply each step of a general rule from the steps of a specific one.
class Implication {
 public:
  Implication(const Rule& general, const Rule& specific)
      : specific_(specific), slots_(general.frame_size) {}

  bool holds(std::span<const Step> steps) {
    if (steps.empty()) return true;
    if (tries_left_ == 0) return false;
    --tries_left_;
    const Step& step = steps.front();
    if (step.form == Step::Form::equals) return implies_equality(step) && holds(steps.subspan(1));
    const auto twin = std::ranges::find_if(specific_.steps, [&](const Step& other) {
      return other.form == step.form && other.slot == slots_[step.slot] && other.op == step.op &&
             other.result == step.result && other.count == step.count && other.open == step.open;
    });
    const bool call = step.form == Step::Form::call;
    if (twin == specific_.steps.end() || (!call && step.form != Step::Form::unpack)) return false;
    const std::size_t count =
        call ? step.op->parameters.size() : step.count + (step.binds_rest ? 1 : 0);
    for (Slot i = 0; i < count; ++i) slots_[step.first + i] = twin->first + i;
    if (holds(steps.subspan(1))) return true;
    if (!call || !step.op->traits.commutative || !others_have_defaults(*twin)) return false;
    std::swap(slots_[step.first], slots_[step.first + 1]);
    return holds(steps.subspan(1));
  }

 private:
  bool has_equality(Slot slot, const Code& code) const {
    return std::ranges::any_of(specific_.steps, [&](const Step& step) {
      return step.form == Step::Form::equals && step.slot == slot && step.code.form == code.form &&
             step.code.value == code.value && step.code.slot == code.slot;
    });
  }

  bool implies_equality(const Step& step) const {
    const Slot slot = slots_[step.slot];
    if (step.code.form == Code::Form::constant) return has_equality(slot, step.code);
    if (step.code.form != Code::Form::variable) return false;
    const Slot other = slots_[step.code.slot];
    return has_equality(slot, {.form = Code::Form::variable, .slot = other}) ||
           has_equality(other, {.form = Code::Form::variable, .slot = slot});
  }

  bool others_have_defaults(const Step& call) const {
    for (Slot i = 2; i < call.op->parameters.size(); ++i) {
      const auto& fallback = call.op->parameters[i].fallback;
      if (!fallback || !has_equality(call.first + i, {.value = *fallback})) return false;
    }
    return true;
  }

  const Rule& specific_;
  /// For each slot of the general rule, the specific rule's slot that holds the same.
  std::vector<Slot> slots_;
  std::size_t tries_left_ = 10'000;
};

}  // namespace

std::vector<Fault> find_hidden_rules(std::span<const Rule* const> rules) {
  std::vector<Fault> warnings;
  for (auto later = rules.begin(); later != rules.end(); ++later) {
    const auto hider = std::find_if(rules.begin(), later, [&](const Rule* earlier) {
      return earlier->local && Implication(*earlier, **later).holds(earlier->steps);
    });
    if (hider == later) continue;
    warnings.emplace_back(
        (*later)->where,
        concat("rule '", (*later)->name, "' is hidden by the earlier rule '", (*hider)->name, "'"),
        "it can fire only where that rule is refused; put it first");
  }
  return warnings;
}

}  // namespace regraft::impl
