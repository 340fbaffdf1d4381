#include "edit/safety.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_set.hpp>
#include <vector>

#include "analysis/order.hpp"
#include "analysis/shapes.hpp"
#include "edit/refusal.hpp"
#include "ir/partial_types.hpp"
#include "ir/verifier.hpp"

namespace regraft::impl {
namespace {

bool is_gradient(const Graph& graph, UseId use) {
  return graph.op(graph.user(use)).role == Role::grad;
}

bool ends_collective(const Graph& graph, NodeId node) {
  return graph.op(node).traits.waits && std::ranges::any_of(graph.operands(node), [&](UseId use) {
           return graph.op(graph.definition(graph.value(use))).traits.collective;
         });
}

bool mirrors(const Graph& graph, ValueId copy, ValueId original) {
  while (copy != original) {
    const NodeId node = graph.definition(copy);
    if (!graph.op(node).traits.mirrors || graph.operands(node).empty()) return false;
    copy = graph.value(graph.operands(node).front());
  }
  return true;
}

}  // namespace

Safety::Difference Safety::check_substitution(ValueId old, std::span<const UseId> uses,
                                              ValueId replacement, bool whole) const {
  const bool same_type = keeps_type(old, uses, replacement);
  check_sharing(old, replacement, whole);
  // The new nodes compute from the match's operands what the matched nodes computed earlier.
  const auto check_reader = [&](NodeId reader) {
    work_limit_.spend(1);
    check_inputs_unchanged(reader, graph_.definition(old));
    if (journal_.created.empty()) return;
    check_inputs_unchanged(reader, journal_.earliest);
    if (journal_.latest != journal_.earliest) check_inputs_unchanged(reader, journal_.latest);
  };
  std::ranges::for_each(journal_.matched, check_reader);
  std::ranges::for_each(observations_.nodes, check_reader);
  if (!same_type) return Difference::type;
  return keeps_strides(old, uses, replacement) ? Difference::none : Difference::strides;
}

/// Refuses another type, unless the rule says that it changes types.
bool Safety::keeps_type(ValueId old, std::span<const UseId> uses, ValueId replacement) const {
  if (journal_.declares("types")) return compatible(graph_.type(replacement), graph_.type(old));
  const auto retyping = std::ranges::find(journal_.retyped, old, &Journal::Retyping::subject);
  const auto require = [&](const Term& wanted) {
    if (compatible(graph_.type(replacement), wanted)) return;
    refuse("the replacement of ", name(old), " has the type ", to_string(graph_.type(replacement)),
           ", not ", to_string(wanted));
  };
  if (uses.empty()) require(graph_.type(old));
  for (const UseId use : uses) {
    const NodeId user = graph_.user(use);
    if (is_gradient(graph_, use)) {
      // A gradient may follow its target to a new type.
      const Term& target = graph_.type(graph_.argument(user, 0).as<ValueId>());
      if (same_type(graph_.type(replacement), target)) continue;
    }
    const bool unaware = retyping != journal_.retyped.end() && user.index < retyping->first_aware;
    require(unaware ? retyping->before : graph_.type(old));
  }
  return true;
}

/// As far as anything can tell.
bool Safety::keeps_strides(ValueId old, std::span<const UseId> uses, ValueId replacement) const {
  const bool recorded = graph_.header().exact_strides;
  if (!recorded && !stride_reach_.consumer(uses)) return true;
  const auto* tensor = graph_.type(replacement).get<TensorType>();
  if (tensor == nullptr ||
      std::ranges::all_of(uses, [this](UseId u) { return is_gradient(graph_, u); })) {
    return true;
  }
  Term before = typing_.strides(old);
  const auto retyping = std::ranges::find(journal_.retyped, old, &Journal::Retyping::subject);
  if (retyping != journal_.retyped.end() && retyping->before.is<TensorType>()) {
    const auto& type = retyping->before.as<TensorType>();
    before = type.strides.is<None>() ? contiguous_strides(type.shape) : type.strides;
  }
  const Term after = typing_.strides(replacement);
  if (before.is<List>() && after.is<List>() && before.as<List>().size() == tensor->shape.size() &&
      same_strides(tensor->shape, before.as<List>(), after.as<List>())) {
    return true;
  }
  // A copy of a node repeats its layout, even one that cannot be inferred.
  if (std::ranges::find(journal_.copies, std::pair(old, replacement)) != journal_.copies.end())
    return true;
  if (mirrors(graph_, replacement, old)) return true;
  return recorded && !before.is<List>() &&
         (journal_.declares("strides") || !rests_on_strides(uses));
}

/// Whether the unknown strides that these uses get can show: to an operator that depends on them,
/// to the caller, or in recorded strides that do not follow without them.
bool Safety::rests_on_strides(std::span<const UseId> uses) const {
  const auto unknown = [](const Term& type) {
    return type.is<TensorType>() && type.as<TensorType>().strides.is<Unknown>();
  };
  std::vector<UseId> pending(uses.begin(), uses.end());
  boost::unordered_flat_set<NodeId> seen;
  while (!pending.empty()) {
    const NodeId user = graph_.user(pending.back());
    pending.pop_back();
    const Operator& op = graph_.op(user);
    if (op.role == Role::grad || !seen.insert(user).second) continue;
    if (op.role != Role::call || op.traits.strided) return true;
    for (const ValueId result : graph_.results(user)) {
      work_limit_.spend(1);
      const Term& type = graph_.type(result);
      if (unknown(type)) {
        std::ranges::copy(graph_.uses(result), std::back_inserter(pending));
      } else if (unknown(typing_.with_strides(op, graph_.arguments(user), List{type})[0])) {
        return true;
      }
    }
  }
  return false;
}

void Safety::check_sharing(ValueId old, ValueId replacement, bool whole) const {
  const bool is_tensor = dtype_of(graph_.type(replacement)) != nullptr;
  if (!is_tensor && graph_.mutating_nodes() == 0) return;
  check_layout_is_fixed(old);
  check_layout_is_fixed(replacement);
  if (aliasing_.same(old, replacement)) return;
  for (const UseId use : whole ? aliasing_.strided_uses(old) : std::span<const UseId>()) {
    if (!typing_.sees_storage(graph_.op(graph_.user(use)))) continue;
    refuse(name(graph_.user(use)), " depends on where ", name(old), " lies in its storage");
  }
  const ValueId old_base = aliasing_.base(old);
  const ValueId new_base = aliasing_.base(replacement);

  // One buffer simply takes over from another, unless a second result has already claimed it.
  const bool takes_over = whole && old_base == old &&
                          journal_.is_new(graph_.definition(new_base)) &&
                          std::ranges::none_of(journal_.redirected, [&](const auto& change) {
                            work_limit_.spend(1);
                            return aliasing_.base(graph_.value(change.subject)) == new_base;
                          });
  if (takes_over) return;
  // New nodes that stand after a write have seen it. A clone has not: it repeats the original.
  const NodeId source = graph_.definition(old);
  const bool derived = graph_.mutating_nodes() > 0 &&
                       journal_.is_new(graph_.definition(new_base)) &&
                       follows_from(graph_.definition(new_base), source);
  check_unwritten(old, derived ? journal_.created.front() : source, {});
  check_unwritten(replacement, source, {});
  if (is_tensor && aliasing_.external(replacement) && !aliasing_.external(old) &&
      !graph_.in_backward(source) && std::ranges::any_of(aliasing_.uses(old), [this](UseId use) {
        return graph_.in_backward(graph_.user(use));
      })) {
    refuse("backward would read ", name(new_base), " for ", name(old),
           ", and the caller may write that after forward");
  }
  if (!is_tensor || !escapes(old)) return;
  if (aliasing_.external(replacement) || escapes(replacement)) {
    refuse("the output ", name(old), " would share storage with an input or another output");
  }
  if (whole && old_base != old && (aliasing_.external(old) || aliasing_.escapes(old).size() > 1)) {
    refuse("the output ", name(old), " would stop sharing storage with ", name(old_base));
  }
}

void Safety::check_inputs_unchanged(NodeId reader, NodeId site) const {
  const Operator& op = graph_.op(reader);
  if (reader == site) return;
  if (op.traits.view) {
    for (const UseId use : graph_.operands(reader)) check_layout_is_fixed(graph_.value(use));
    return;
  }
  if (graph_.mutating_nodes() > 0) {
    for (const UseId use : graph_.operands(reader))
      check_unwritten(graph_.value(use), reader, site);
    for (const ValueId result : graph_.results(reader)) check_unwritten(result, reader, site);
  }
  if (op.traits.reads.empty()) return;
  for (const NodeId other : crossed(reader, site)) {
    if (effects_conflict(op, graph_.op(other), journal_.changes)) {
      refuse(name(reader), " would move across the effect of ", name(other));
    }
  }
}

/// No node from before the firing writes the storage between `from` and `to`, or the end.
void Safety::check_unwritten(ValueId value, NodeId from, NodeId to) const {
  if (to && graph_.precedes(to, from)) std::swap(from, to);
  const std::span<const UseId> writes = aliasing_.writes(value);
  const auto later = std::ranges::partition_point(
      writes, [&](UseId write) { return !graph_.precedes(from, graph_.user(write)); });
  for (const UseId write : std::span(later, writes.end())) {
    work_limit_.spend(1);
    const NodeId writer = graph_.user(write);
    if (to && !graph_.precedes(writer, to)) return;
    if (journal_.is_new(writer) || typing_.apart(value, graph_.value(write))) continue;
    refuse(name(writer), " writes the storage of ", name(value), to ? " in between" : " later");
  }
}

/// An operator that is `strided` and writes may reshape one tensor in place, and not its views. So
/// no two values of that storage can be taken for each other.
void Safety::check_layout_is_fixed(ValueId value) const {
  if (graph_.mutating_nodes() == 0) return;
  for (const UseId use : aliasing_.strided_uses(value)) {
    if (!graph_.op(graph_.user(use)).mutates()) continue;
    refuse(name(graph_.user(use)), " changes the layout of ", name(value), " or of a view of it");
  }
}

void Safety::check_no_overlap(UseId write) const {
  const ValueId target = graph_.value(write);
  const auto* tensor = graph_.type(target).get<TensorType>();
  if (tensor == nullptr) return;
  const Term steps = typing_.strides(target);
  bool overlaps = steps.is<List>() ? !overlap_free({tensor->shape, steps.as<List>()})
                                   : aliasing_.base(target) != target;
  for (const UseId use : graph_.operands(graph_.user(write))) {
    const ValueId other = graph_.value(use);
    overlaps = overlaps || (other != target && aliasing_.base(other) == aliasing_.base(target) &&
                            !typing_.apart(other, target));
  }
  if (overlaps)
    refuse(graph_.op(graph_.user(write)).name, " may overwrite elements of ", name(target),
           " that it has yet to read");
}

NodeId Safety::last_reader(UseId use) const {
  const NodeId user = graph_.user(use);
  if (!graph_.op(user).traits.async || graph_.result_count(user) == 0 ||
      graph_.unused(graph_.result(user)))
    return user;
  return graph_.user(graph_.first_use(graph_.result(user)));
}

void Safety::check_move(NodeId node, NodeId position) const {
  // Most nodes conflict with none, and a rule that orders a whole graph moves each of them far.
  const Operator& op = graph_.op(node);
  const auto is_constant = [&](UseId use) {
    const ValueId value = graph_.value(use);
    return !op.traits.waits && aliasing_.writes(value).empty() && aliasing_.releases(value).empty();
  };
  if (!has_effects(op, journal_.changes) && !op.opaque() && op.traits.reads.empty() &&
      (graph_.mutating_nodes() == 0 || std::ranges::all_of(graph_.operands(node), is_constant)) &&
      (!op.traits.collective || (observations_.local.empty() && observations_.sizes.empty()))) {
    return;
  }
  const auto check = [&](NodeId other) {
    if (effects_conflict(graph_.op(node), graph_.op(other), journal_.changes) ||
        storage_conflicts(graph_, aliasing_, node, other)) {
      refuse(name(node), " cannot move across ", name(other));
    }
    if (graph_.op(node).traits.collective && graph_.op(other).traits.collective)
      check_ranks_agree(node);
  };
  if (!position) position = graph_.last();
  for (const NodeId other : crossed(node, position)) check(other);
  if (position != node && (position == graph_.last() || graph_.precedes(position, node)))
    check(position);
}

void Safety::check_copy(NodeId original, NodeId copy) const {
  check_inputs_unchanged(original, copy);
}

void Safety::check_outcome() const {
  for (const NodeId node : journal_.doomed) {
    for (const ValueId result : graph_.results(node)) {
      for (const UseId use : graph_.uses(result)) {
        if (stays(graph_.user(use)))
          refuse(name(node), " is still used by ", name(graph_.user(use)));
      }
    }
  }
  for (const NodeId node : journal_.created) check_placement(node);
  for (const auto& change : journal_.redirected) check_placement(graph_.user(change.subject));
  for (const auto& change : journal_.moved) {
    check_placement(change.subject);
    for (const ValueId result : graph_.results(change.subject)) {
      for (const UseId use : graph_.uses(result)) check_placement(graph_.user(use));
    }
  }
  check_retyped_uses();
  check_effects();
  for (const auto* nodes : {&journal_.created, &journal_.doomed}) {
    const auto found = std::ranges::find_if(*nodes, [this](NodeId node) {
      return graph_.op(node).traits.collective || ends_collective(graph_, node);
    });
    if (found != nodes->end()) check_ranks_agree(*found);
  }
  if (graph_.mutating_nodes() == 0) return;
  check_writes(journal_.created, journal_.doomed);
  check_writes(journal_.doomed, journal_.created);
}

void Safety::check_placement(NodeId node) const {
  work_limit_.spend(graph_.slots(node).size() + aliasing_.take_steps());
  if (const auto fault = verify_operands(graph_, node)) refuse(fault->message);
  const NodeId previous = graph_.previous(node);
  if (previous && graph_.op(previous).role == Role::output)
    refuse(name(node), " would follow 'return'");
  for (const UseId use : graph_.operands(node)) {
    const ValueId operand = graph_.value(use);
    const NodeId definition = graph_.definition(operand);
    if (graph_.op(definition).traits.async) {
      if (const auto fault = verify_operands(graph_, definition)) refuse(fault->message);
    }
    if (graph_.mutating_nodes() > 0) check_lifetime(operand);
  }
  if (graph_.mutating_nodes() == 0 || !graph_.op(node).traits.waits) return;
  for (const UseId pending : graph_.operands(node)) {
    const NodeId start = graph_.definition(graph_.value(pending));
    for (const NodeId other : crossed(start, node)) {
      if (storage_conflicts(graph_, aliasing_, start, other)) {
        refuse(name(other), " would change what ", name(start), " is still reading");
      }
    }
  }
}

void Safety::check_lifetime(ValueId value) const {
  for (const UseId candidate : aliasing_.releases(value)) {
    const NodeId release = graph_.user(candidate);
    if (!stays(release)) continue;
    if (aliasing_.external(value) || !aliasing_.escapes(value).empty()) {
      refuse(name(value), " cannot be released: its storage is the caller's");
    }
    for (const UseId use : aliasing_.uses(value)) {
      const NodeId user = graph_.user(use);
      if (stays(user) && graph_.precedes(release, last_reader(use))) {
        refuse(name(user), " would use ", name(value), " after its release");
      }
    }
  }
}

/// A write that the firing adds or removes must be invisible, unless the other side has it too.
void Safety::check_writes(std::span<const NodeId> nodes, std::span<const NodeId> others) const {
  for (const NodeId node : nodes) {
    for (const UseId written : graph_.operands(node)) {
      if (!graph_.parameter(written).kind.written) continue;
      work_limit_.spend(others.size() + aliasing_.take_steps());
      if (journal_.is_new(node)) check_no_overlap(written);
      const ValueId target = graph_.value(written);
      const auto balanced = [&](UseId write) {
        return std::ranges::count(others, graph_.user(write)) > 0 && graph_.value(write) == target;
      };
      if (journal_.is_new(graph_.definition(aliasing_.base(target))) ||
          std::ranges::any_of(aliasing_.writes(target), balanced)) {
        continue;
      }
      const auto sees_it = [&](UseId use) {
        const NodeId user = graph_.user(use);
        const NodeId source = graph_.definition(graph_.value(use));
        const bool through_result = journal_.is_new(node) && !graph_.precedes(source, node) &&
                                    (source == node || follows_from(source, node));
        return stays(user) && graph_.precedes(node, last_reader(use)) && !through_result;
      };
      if (aliasing_.external(target) || std::ranges::any_of(aliasing_.uses(target), sees_it)) {
        refuse("the write of ", graph_.op(node).name, " to ", name(target), " is visible later");
      }
    }
  }
}

/// Each effect that goes is paired with one of the same classes that comes, in the same order.
void Safety::check_effects() const {
  const auto with_effects = [this](std::span<const NodeId> nodes) {
    std::vector<NodeId> kept;
    std::ranges::copy_if(nodes, std::back_inserter(kept), [this](NodeId node) {
      return has_effects(graph_.op(node), journal_.changes);
    });
    std::ranges::sort(kept, [this](NodeId a, NodeId b) { return graph_.precedes(a, b); });
    return kept;
  };
  const auto classes = [this](NodeId node) {
    return graph_.op(node).opaque() ? std::string(kOpaqueEffect)
                                    : join(graph_.op(node).traits.effects);
  };
  const std::vector<NodeId> gone = with_effects(journal_.doomed);
  const std::vector<NodeId> come = with_effects(journal_.created);
  if (gone.size() != come.size()) {
    const NodeId node = gone.size() > come.size() ? gone.back() : come.back();
    refuse("it would ", gone.size() > come.size() ? "drop" : "add", " the effect of ",
           graph_.op(node).name, ", and the rule does not say 'changes ", classes(node), "'");
  }
  for (std::size_t i = 0; i < gone.size(); ++i) {
    if (classes(gone[i]) != classes(come[i])) {
      refuse(graph_.op(come[i]).name, " has other effects than ", graph_.op(gone[i]).name);
    }
    // Among several, only an equal call shows which one a new node stands for.
    if (gone.size() > 1 && (&graph_.op(gone[i]) != &graph_.op(come[i]) ||
                            graph_.arguments(gone[i]) != graph_.arguments(come[i]))) {
      refuse("it may reorder the effects of ", name(gone[i]),
             " and of other nodes, and the rule does not say 'changes ", classes(gone[i]), "'");
    }
    for (const NodeId other : crossed(gone[i], come[i])) {
      if (stays(other) && !journal_.is_new(other) &&
          effects_conflict(graph_.op(come[i]), graph_.op(other), journal_.changes)) {
        refuse("the effect of ", name(gone[i]), " would move across that of ", name(other));
      }
    }
  }
}

bool Safety::lets_ranks_diverge() const {
  return !observations_.local.empty() &&
         std::ranges::any_of(journal_.moved, [this](const auto& move) {
           const Traits& traits = graph_.op(move.subject).traits;
           return traits.collective || traits.waits || traits.releases;
         });
}

void Safety::check_ranks_agree(NodeId collective) const {
  if (!observations_.local.empty()) {
    refuse("whether ", name(collective), " runs, or when, would depend on ", observations_.local,
           "(…), which may differ between ranks");
  }
  for (const ValueId value : observations_.sizes) {
    if (sized_alike_on_all_ranks(graph_, value)) continue;
    refuse("whether ", name(collective), " runs, or when, would depend on the size of ",
           name(value), ", which may differ between ranks");
  }
}

bool Safety::escapes(ValueId value) const {
  return std::ranges::any_of(aliasing_.escapes(value),
                             [&](UseId use) { return !typing_.apart(value, graph_.value(use)); });
}

std::vector<NodeId> Safety::crossed(NodeId a, NodeId b) const {
  std::vector<NodeId> nodes;
  std::ranges::copy(between(graph_, a, b), std::back_inserter(nodes));
  work_limit_.spend(nodes.size());
  return nodes;
}

bool Safety::follows_from(NodeId node, NodeId source) const {
  const Dependence found = dependence(graph_, node, source);
  work_limit_.spend(found.steps);
  return found.holds;
}

void Safety::check_retyped_uses() const {
  for (const Journal::Retyping& retyping : journal_.retyped) {
    for (const UseId use : graph_.uses(retyping.subject)) {
      const NodeId user = graph_.user(use);
      if (user.index < retyping.first_aware && stays(user)) {
        refuse(name(user), " still needs ", name(retyping.subject), " as ",
               to_string(retyping.before));
      }
    }
  }
}

}  // namespace regraft::impl
