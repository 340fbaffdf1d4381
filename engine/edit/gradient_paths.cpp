// The two gradients are followed up the graph together, the latest value first, until they flow
// alike. That is usually at the operands of the match. A rule may take any way through the nodes
// that it replaces, so they are compared only where the replacement draws on the graph, and at
// parameters and inputs.
#include "edit/gradient_paths.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_set.hpp>
#include <cstdint>
#include <map>

#include "edit/refusal.hpp"

namespace regraft::impl {
namespace {

/// A gradient comes `directly` if it has passed no value that the replacement draws on.
enum class Reach : std::uint8_t { never, indirectly, directly };

/// What the walk knows of a value.
struct Marks {
  /// How the gradient of the old value reaches it, and how that of the replacement does.
  Reach before = Reach::never, after = Reach::never;
  /// The old value is computed from it.
  bool feeds_old = false;
  /// It is the replacement, or an operand of a new node.
  bool drawn_on = false;

  bool loses() const { return drawn_on ? after < before : after == Reach::never && after < before; }
  bool gains() const { return before == Reach::never && before < after; }
  bool differ() const { return loses() || gains(); }
};

}  // namespace

void GradientPaths::check_substitution(ValueId old, ValueId replacement) {
  check_copy_stays(old, replacement);
  const auto later = [this](ValueId a, ValueId b) {
    const NodeId first = graph_.definition(a);
    const NodeId second = graph_.definition(b);
    return first == second ? a < b : graph_.precedes(second, first);
  };
  std::map<ValueId, Marks, decltype(later)> front(later);
  front[old] = {.before = Reach::directly, .feeds_old = true};
  front[replacement] = {.after = Reach::directly, .drawn_on = true};

  while (std::ranges::any_of(front | std::views::values, &Marks::differ)) {
    workspace_.work_limit.spend(front.size());
    const auto [value, marks] = *front.begin();
    front.erase(front.begin());
    const NodeId node = graph_.definition(value);
    const bool is_new = journal_.is_new(node);
    const bool compared = !is_new && (marks.drawn_on || graph_.op(node).role != Role::call);
    // A rule that joins calls brings in the others' operands, which this result adds nothing to.
    if (compared && marks.differ() && marks.feeds_old && takes_gradient(value)) {
      refuse("the gradient of ", describe(graph_, graph_.definition(old)),
             marks.loses() ? " would no longer reach " : " would come to reach ",
             describe(graph_, node), ", and the rule does not say 'changes ", kGradients, "'");
    }
    if (compared && marks.gains() && takes_gradient(value) && !takes_gradient(old)) {
      refuse(describe(graph_, graph_.definition(old)), " would come to need a gradient, for ",
             describe(graph_, node));
    }
    for (const UseId use : graph_.operands(node)) {
      Marks& operand = front[graph_.value(use)];
      operand.feeds_old |= marks.feeds_old;
      operand.drawn_on |= is_new;
    }
    if (std::max(marks.before, marks.after) == Reach::never) continue;
    const Reach most = compared ? Reach::indirectly : Reach::directly;
    for (const UseId use : exits(value)) {
      Marks& operand = front[graph_.value(use)];
      operand.before = std::max(operand.before, std::min(marks.before, most));
      operand.after = std::max(operand.after, std::min(marks.after, most));
    }
  }
}

/// Autograd may save the operands of any call that passes a gradient.
void GradientPaths::check_copy_stays(ValueId old, ValueId replacement) {
  AliasAnalysis& aliasing = workspace_.aliasing;
  if (!aliasing.external(replacement) || aliasing.external(old)) return;
  for (const UseId use : aliasing.uses(old)) {
    const NodeId user = graph_.user(use);
    if (std::ranges::any_of(graph_.results(user),
                            [this](ValueId v) { return takes_gradient(v); })) {
      refuse("the backward of ", describe(graph_, user), " may read ",
             describe(graph_, graph_.definition(aliasing.base(replacement))),
             ", and the caller may write that after forward");
    }
  }
}

std::span<const UseId> GradientPaths::exits(ValueId value) {
  if (const auto known = exits_.find(value); known != exits_.end()) return known->second;
  const NodeId node = graph_.definition(value);
  if (graph_.op(node).role != Role::call) return {};
  std::vector<UseId> operands;
  std::ranges::copy(graph_.operands(node), std::back_inserter(operands));
  std::ranges::stable_sort(operands, {}, [this](UseId use) { return &graph_.parameter(use); });
  std::vector<UseId> found;
  for (const std::size_t position : host_.receivers(graph_, value))
    found.push_back(operands.at(position));
  return exits_.emplace(value, std::move(found)).first->second;
}

bool GradientPaths::takes_gradient(ValueId value) {
  boost::unordered_flat_set<ValueId> seen;
  std::vector<ValueId> pending{value};
  while (!pending.empty()) {
    workspace_.work_limit.spend(1);
    const ValueId next = pending.back();
    pending.pop_back();
    if (!seen.insert(next).second) continue;
    if (host_.learned.contains(graph_.name(next))) return true;
    for (const UseId use : exits(next)) pending.push_back(graph_.value(use));
    // What is written through another view gets a gradient too.
    for (const UseId write : workspace_.aliasing.writes(next))
      std::ranges::copy(graph_.results(graph_.user(write)), std::back_inserter(pending));
  }
  return false;
}

}  // namespace regraft::impl
