#include "sema/shadowing.hpp"

#include <algorithm>
#include <boost/unordered/unordered_map.hpp>
#include <set>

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
      return step.form == Step::Form::equals && step.slot == slot && step.tolerance == 0 &&
             step.code.form == code.form && step.code.value == code.value &&
             step.code.slot == code.slot;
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

/// The operators and the constants that a rule's steps test. One that hides it tests no others.
std::vector<Term> features_of(const Rule& rule) {
  std::vector<Term> all;
  for (const Step& step : rule.steps) {
    if (step.form == Step::Form::call) all.emplace_back(List{std::int64_t{step.op->id}});
    if (step.form == Step::Form::equals && step.code.form == Code::Form::constant)
      all.push_back(step.code.value);
  }
  return all;
}

/// The rules that can hide later ones, each filed under its rarest feature.
class Hiders {
 public:
  void add(std::size_t position, const std::vector<Term>& features) {
    std::vector<std::size_t>* rarest = &featureless_;
    for (const Term& feature : features) {
      std::vector<std::size_t>& filed = by_feature_[feature];
      if (rarest == &featureless_ || filed.size() <= rarest->size()) rarest = &filed;
    }
    rarest->push_back(position);
  }

  std::set<std::size_t> candidates(const std::vector<Term>& features) {
    std::set<std::size_t> all(featureless_.begin(), featureless_.end());
    for (const Term& feature : features)
      all.insert(by_feature_[feature].begin(), by_feature_[feature].end());
    return all;
  }

 private:
  boost::unordered_map<Term, std::vector<std::size_t>> by_feature_;
  std::vector<std::size_t> featureless_;
};

}  // namespace

std::vector<Fault> find_hidden_rules(std::span<const Rule* const> rules) {
  std::vector<Fault> warnings;
  Hiders hiders;
  for (std::size_t position = 0; position < rules.size(); ++position) {
    const Rule& later = *rules[position];
    const std::vector<Term> features = features_of(later);
    const std::set<std::size_t> candidates = hiders.candidates(features);
    const auto hider = std::ranges::find_if(candidates, [&](std::size_t earlier) {
      return Implication(*rules[earlier], later).holds(rules[earlier]->steps);
    });
    if (hider == candidates.end()) {
      if (later.local) hiders.add(position, features);
      continue;
    }
    warnings.emplace_back(
        later.where,
        concat("rule '", later.name, "' is hidden by the earlier rule '", rules[*hider]->name, "'"),
        "it can fire only where that rule is refused; put it first");
  }
  return warnings;
}

}  // namespace regraft::impl
