#include "analysis/usage.hpp"

#include <algorithm>
#include <utility>

#include "ir/size.hpp"

namespace regraft::impl {

const PrefixSumTree& Usage::sums() {
  if (!std::exchange(open_, true)) {
    for (const NodeId node : graph_.nodes()) mark_stale(node);
  }
  accounts_.resize(graph_.node_capacity());
  for (const NodeId node : stale_) book(node);
  stale_.clear();
  for (const NodeId node : unposted_) {
    account(node).unposted = false;
    if (!graph_.erased(node)) sums_.set(node, entry_of(node));
  }
  unposted_.clear();
  return sums_;
}

const std::optional<NodeCost>& Usage::cost(NodeId node) {
  Account& own = account(node);
  if (!std::exchange(own.priced, true)) own.cost = prices_.cost(graph_, node);
  return own.cost;
}

std::span<const Usage::Span> Usage::spans(NodeId node) {
  sums();
  return {account(node).spans.data(), account(node).spans.size()};
}

std::int64_t Usage::peak(Level Entry::* level, NodeId first, NodeId last) {
  const Entry earlier = first ? sums().before(first) : Entry();
  return (earlier.*level).change + (sums().over(first, last).*level).peak;
}

void Usage::touched(NodeId node) {
  if (!open_) return;
  mark_stale(node);
  mark_operands(node);
}

void Usage::leaving(NodeId node) {
  touched(node);
  if (open_) sums_.erase(node);
}

void Usage::redirected(UseId use, ValueId before) {
  if (graph_.user(use).index < accounts_.size()) account(graph_.user(use)).priced = false;
  if (!open_) return;
  const NodeId source = graph_.definition(before);
  mark_stale(graph_.definition(aliasing_.base(before)));
  if (graph_.op(source).traits.async) mark_operands(source);
  touched(graph_.user(use));
}

Usage::Account& Usage::account(NodeId node) {
  if (node.index >= accounts_.size()) accounts_.resize(graph_.node_capacity());
  return accounts_[node.index];
}

void Usage::mark_stale(NodeId node) {
  if (!std::exchange(account(node).stale, true)) stale_.push_back(node);
}

void Usage::mark_unposted(NodeId node) {
  if (!std::exchange(account(node).unposted, true)) unposted_.push_back(node);
}

/// A wait also ends the reading of what its start was given.
void Usage::mark_operands(NodeId node) {
  for (const UseId use : graph_.operands(node)) {
    const ValueId operand = graph_.value(use);
    mark_stale(graph_.definition(aliasing_.base(operand)));
    if (graph_.op(node).traits.waits) mark_operands(graph_.definition(operand));
  }
}

void Usage::book(NodeId node) {
  Account& own = account(node);
  own.stale = false;
  for (const Span& span : own.spans) transfer(span, -1);
  own.spans.clear();
  mark_unposted(node);
  const Operator& op = graph_.op(node);
  if (graph_.erased(node) || op.role == Role::param) return;
  for (const ValueId result : graph_.results(node)) {
    if (aliased_use(graph_, result)) continue;
    if (const auto span = span_of(result)) own.spans.push_back(*span);
  }
  if (const auto& known = cost(node); known && known->scratch > 0) {
    own.spans.push_back({node, first_wait(node), known->scratch, known->planned});
  }
  for (const Span& span : own.spans) transfer(span, 1);
}

void Usage::transfer(const Span& span, std::int64_t sign) {
  booked_ += sign * std::min(span.bytes, kMostBytes);
  if (booked_ >= kMostBytes) throw ArithmeticError("the tensors take more than 2^56 bytes");
  Flow Account::* const flow = span.buffer ? &Account::buffers : &Account::rest;
  (account(span.first).*flow).taken += sign * span.bytes;
  mark_unposted(span.first);
  if (!span.last) return;
  (account(span.last).*flow).given += sign * span.bytes;
  mark_unposted(span.last);
}

/// A buffer is what a planned collective takes or gives, unless the caller is left with it.
std::optional<Usage::Span> Usage::span_of(ValueId owner) {
  const auto bytes = prices_.bytes(graph_.type(owner));
  if (!bytes || *bytes == 0) return std::nullopt;
  const NodeId node = graph_.definition(owner);
  const Operator& op = graph_.op(node);
  if (op.traits.offloads) return std::nullopt;
  if (op.role == Role::input) return Span{node, {}, *bytes, false};
  if (op.traits.persists) return Span{graph_.nodes().front(), {}, *bytes, op.traits.collective};
  Span span{node, node, *bytes, planned(node)};
  for (const UseId use : aliasing_.uses(owner)) {
    const NodeId user = graph_.user(use);
    const Operator& reader = graph_.op(user);
    if (reader.role != Role::call) return Span{node, {}, *bytes, false};
    const NodeId end = reader.traits.buffered ? user : first_wait(user);
    if (graph_.precedes(span.last, end)) span.last = end;
    span.buffer =
        span.buffer || (planned(user) && prices_.bytes(graph_.type(graph_.value(use))) == bytes);
  }
  return span;
}

bool Usage::planned(NodeId node) {
  return graph_.op(node).traits.collective &&
         cost(node).value_or(NodeCost{.planned = true}).planned;
}

/// The node itself, unless it only starts its work.
NodeId Usage::first_wait(NodeId start) const {
  if (!graph_.op(start).traits.async) return start;
  NodeId first;
  for (const ValueId result : graph_.results(start)) {
    for (const UseId use : graph_.uses(result)) {
      if (!first || graph_.precedes(graph_.user(use), first)) first = graph_.user(use);
    }
  }
  return first ? first : start;
}

Entry Usage::entry_of(NodeId node) {
  const std::optional<NodeCost> known = cost(node);
  const Flow buffers = account(node).buffers;
  const Flow rest = account(node).rest;
  const auto level = [](Flow flow) { return Level{flow.taken - flow.given, flow.taken}; };
  Entry entry{.all = level({buffers.taken + rest.taken, buffers.given + rest.given}),
              .buffers = level(buffers),
              .rest = level(rest),
              .seconds = known ? known->seconds : 0,
              .unknown = known ? 0 : 1};
  const auto awaited = [this](UseId use) { return planned(graph_.definition(graph_.value(use))); };
  if (!graph_.op(node).traits.waits || std::ranges::none_of(graph_.operands(node), awaited))
    return entry;
  for (const ValueId result : graph_.results(node)) {
    const auto own = [&](UseId use) { return graph_.op(graph_.user(use)).role == Role::grad; };
    if (std::ranges::none_of(graph_.uses(result), own))
      entry.delivered += prices_.bytes(graph_.type(result)).value_or(0);
  }
  return entry;
}

}  // namespace regraft::impl
