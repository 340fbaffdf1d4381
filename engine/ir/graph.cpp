#include "ir/graph.hpp"

#include <algorithm>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

/// The distance between the order labels of nodes that are appended one after another.
constexpr std::uint64_t kOrderGap = std::uint64_t{1} << 32;

}  // namespace

List Graph::arguments(NodeId node) const {
  List all;
  all.reserve(op(node).parameters.size());
  for (std::size_t i = 0; i < op(node).parameters.size(); ++i) all.push_back(argument(node, i));
  return all;
}

NodeId Graph::gradient(ValueId target) const {
  const auto found = gradients_.find(target);
  return found == gradients_.end() ? NodeId() : found->second;
}

void Graph::transfer_name(ValueId from, ValueId to) {
  at(to).name = std::exchange(at(from).name, 0);
  names_.set_owner(at(to).name, to);
}

ValueNamer Graph::namer() const {
  return [this](ValueId value) { return name(value); };
}

void Graph::reserve(std::size_t nodes) {
  nodes_.reserve(nodes_.size() + nodes);
  values_.reserve(values_.size() + nodes);
  slots_.reserve(slots_.size() + (3 * nodes));
}

NodeId Graph::insert(const Operator& op, std::span<const Term> arguments,
                     std::span<const Term> types, NodeId position) {
  const NodeId node = NodeId::at(nodes_.size());
  nodes_.push_back({.op = &op,
                    .first_slot = static_cast<std::uint32_t>(slots_.size()),
                    .first_result = static_cast<std::uint32_t>(values_.size()),
                    .result_count = static_cast<std::uint32_t>(types.size())});
  for (const Term& type : types) values_.push_back({.definition = node, .type = intern(type)});
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    slots_.push_back({.parameter = static_cast<std::uint16_t>(i), .user = node});
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (op.role == Role::grad && i == 0) {
      at(slot(node, i)).index = intern(arguments[i]);
      gradients_.emplace(arguments[i].as<ValueId>(), node);
    } else {
      fill(slot(node, i), arguments[i]);
    }
  }
  at(node).slot_count = static_cast<std::uint32_t>(slots_.size()) - at(node).first_slot;
  link(node, position);
  if (op.role == Role::boundary) boundary_ = node;
  if (op.mutates()) ++mutating_;
  if (op.traits.strided) ++strided_;
  ++size_;
  return node;
}

void Graph::move(NodeId node, NodeId position) {
  if (node == position) return;
  unlink(node);
  link(node, position);
}

void Graph::erase(NodeId node) {
  for (const UseId use : operands(node)) unlink(use);
  if (op(node).role == Role::grad) gradients_.erase(argument(node, 0).as<ValueId>());
  if (node == boundary_) boundary_ = {};
  if (op(node).mutates()) --mutating_;
  if (op(node).traits.strided) --strided_;
  unlink(node);
  at(node).order = 0;
  --size_;
}

void Graph::set_operand(UseId use, ValueId value) {
  unlink(use);
  at(use).index = value.index;
  link(use);
}

void Graph::set_type(ValueId value, const Term& type) { at(value).type = intern(type); }

void Graph::set_tags(NodeId node, const Tags& tags) { at(node).tags = intern(tags.term()); }

Graph::TermIndex Graph::intern(const Term& term) {
  if (term.is<None>()) return 0;
  if (const auto known = indices_by_identity_.find(term.identity());
      known != indices_by_identity_.end()) {
    return known->second;
  }
  const auto [entry, added] =
      term_indices_.try_emplace(term, static_cast<TermIndex>(terms_.size()));
  if (added) terms_.push_back(term);
  if (added && term.identity() != nullptr)
    indices_by_identity_.emplace(term.identity(), entry->second);
  return entry->second;
}

Term Graph::read(UseId use) const {
  const Slot& slot = at(use);
  if (slot.content == Content::value) return value(use);
  if (slot.content == Content::literal) return terms_[slot.index];
  List items;
  for (UseId item{slot.index}; item != slot.next; ++item.index) items.push_back(read(item));
  return items;
}

void Graph::fill(UseId use, const Term& argument) {
  if (const auto* value = argument.get<ValueId>()) {
    at(use).content = Content::value;
    at(use).index = value->index;
    link(use);
  } else if (holds_values(argument)) {
    const List& items = argument.as<List>();
    const std::size_t first = slots_.size();
    slots_.resize(first + items.size(), {.parameter = at(use).parameter, .user = user(use)});
    at(use).content = Content::list;
    at(use).index = static_cast<std::uint32_t>(first);
    at(use).next = UseId::at(slots_.size());
    for (std::size_t i = 0; i < items.size(); ++i) fill(UseId::at(first + i), items[i]);
  } else {
    at(use).index = intern(argument);
  }
}

void Graph::link(UseId use) {
  const UseId head = std::exchange(at(value(use)).first_use, use);
  at(use).previous = {};
  at(use).next = head;
  if (head) at(head).previous = use;
}

void Graph::unlink(UseId use) {
  const Slot& slot = at(use);
  (slot.previous ? at(slot.previous).next : at(value(use)).first_use) = slot.next;
  if (slot.next) at(slot.next).previous = slot.previous;
}

void Graph::link(NodeId node, NodeId position) {
  const NodeId before = std::exchange(position ? at(position).previous : last_, node);
  (before ? at(before).next : first_) = node;
  at(node).previous = before;
  at(node).next = position;
  label(node);
}

void Graph::unlink(NodeId node) {
  const Node& entry = at(node);
  (entry.previous ? at(entry.previous).next : first_) = entry.next;
  (entry.next ? at(entry.next).previous : last_) = entry.previous;
}

// Dietz and Sleator's order maintenance: take the shortest run of nodes from `node` whose range of
// labels exceeds the square of its length, and spread it evenly. The run is usually `node` alone.
void Graph::label(NodeId node) {
  const std::uint64_t low = previous(node) ? at(previous(node)).order : 0;
  std::uint64_t parts = 2;
  NodeId end = next(node);
  for (; end && at(end).order - low <= parts * parts; end = next(end)) ++parts;
  const std::uint64_t gap = end ? (at(end).order - low) / parts : kOrderGap;
  std::uint64_t order = low;
  for (; node != end; node = next(node)) at(node).order = order += gap;
}

UseId aliased_use(const Graph& graph, ValueId value) {
  const NodeId node = graph.definition(value);
  const std::string& alias = graph.op(node).result_kind(graph.result_index(value)).alias;
  if (alias.empty()) return {};
  // Where a list of arguments gives a list of results, each result shares its own item's storage.
  std::size_t skipped = graph.op(node).variadic() ? graph.result_index(value) : 0;
  UseId found;
  for (const UseId use : graph.operands(node)) {
    if (graph.parameter(use).kind.alias != alias) continue;
    found = use;
    if (skipped-- == 0) break;
  }
  return found;
}

List result_list(const Graph& graph, NodeId node) {
  List all;
  for (const ValueId value : graph.results(node)) all.emplace_back(value);
  return all;
}

std::string describe(const Graph& graph, NodeId node) {
  if (graph.result_count(node) == 0 || graph.name(graph.result(node)).empty()) {
    return graph.op(node).name;
  }
  return concat("%", graph.name(graph.result(node)));
}

}  // namespace regraft::impl
