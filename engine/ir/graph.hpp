// One ordered graph, stored in arenas.
//
// Nodes form a doubly linked list in execution order and carry increasing labels, so comparing two
// positions takes constant time. The operand slots that use a value form an intrusive list, so
// every edit takes constant time too. An id is never reused and stays readable after an erasure.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <deque>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/chain.hpp"
#include "ir/name_table.hpp"
#include "ir/operator.hpp"
#include "ir/stage.hpp"
#include "ir/tags.hpp"

namespace regraft::impl {

class Graph {
  template <class T>
  static auto span_of(std::size_t first, std::size_t count) {
    return std::views::iota(first, first + count) | std::views::transform(&T::at);
  }

 public:
  struct Header {
    std::string name;
    std::optional<Stage> stage = {};
    /// Types record all strides: a type without them is contiguous. Otherwise they are inferred.
    bool exact_strides = false;
  };

  explicit Graph(Header header) : header_(std::move(header)) {}
  /// The copy has the same ids.
  explicit Graph(const Graph&) = default;
  Graph(Graph&&) noexcept = default;
  Graph& operator=(Graph&&) = default;

  const Header& header() const { return header_; }

  // Nodes, in execution order.

  auto nodes() const { return Chain<Graph, NodeId, &Graph::next>(*this, first_); }
  NodeId next(NodeId node) const { return at(node).next; }
  NodeId previous(NodeId node) const { return at(node).previous; }
  NodeId last() const { return last_; }
  bool precedes(NodeId a, NodeId b) const { return at(a).order < at(b).order; }
  /// The node that divides forward from backward, if there is one.
  NodeId boundary() const { return boundary_; }
  bool in_backward(NodeId node) const { return boundary_ && precedes(boundary_, node); }
  bool erased(NodeId node) const { return at(node).order == 0; }
  std::size_t size() const { return size_; }
  /// One more than the highest index so far, for sizing side tables.
  std::size_t node_capacity() const { return nodes_.size(); }
  std::size_t value_capacity() const { return values_.size(); }
  /// How many nodes write or free an argument. With none, nothing can race.
  std::size_t mutating_nodes() const { return mutating_; }
  /// How many nodes depend on strides. With none, no stride matters.
  std::size_t strided_nodes() const { return strided_; }

  // What a node is.

  const Operator& op(NodeId node) const { return *at(node).op; }
  Term argument(NodeId node, std::size_t index) const {
    const UseId use = slot(node, index);
    return holds_value(use) ? Term(value(use)) : read(use);
  }
  /// One term for each parameter of the operator, defaults included.
  List arguments(NodeId node) const;
  Tags tags(NodeId node) const { return Tags(terms_[at(node).tags]); }
  std::size_t result_count(NodeId node) const { return at(node).result_count; }
  ValueId result(NodeId node, std::size_t index = 0) const {
    return ValueId::at(at(node).first_result + index);
  }
  auto results(NodeId node) const {
    return span_of<ValueId>(at(node).first_result, result_count(node));
  }
  /// All slots of the node: one for each parameter, then the items of lists that hold values.
  auto slots(NodeId node) const { return span_of<UseId>(at(node).first_slot, at(node).slot_count); }
  /// The slots of the node that hold values, those inside lists too.
  auto operands(NodeId node) const {
    return slots(node) | std::views::filter([this](UseId use) { return holds_value(use); });
  }
  UseId slot(NodeId node, std::size_t index) const {
    return UseId::at(at(node).first_slot + index);
  }

  // Values and their uses.

  NodeId definition(ValueId value) const { return at(value).definition; }
  std::size_t result_index(ValueId value) const {
    return value.index - result(definition(value)).index;
  }
  const Term& type(ValueId value) const { return terms_[at(value).type]; }
  /// In no particular order.
  auto uses(ValueId value) const {
    return Chain<Graph, UseId, &Graph::next_use>(*this, at(value).first_use);
  }
  UseId first_use(ValueId value) const { return at(value).first_use; }
  UseId next_use(UseId use) const { return at(use).next; }
  bool unused(ValueId value) const { return !first_use(value); }
  bool single_use(ValueId value) const { return !unused(value) && !next_use(first_use(value)); }
  bool holds_value(UseId use) const { return at(use).content == Content::value; }
  ValueId value(UseId use) const { return {at(use).index}; }
  NodeId user(UseId use) const { return at(use).user; }
  /// The parameter that the slot belongs to.
  const Parameter& parameter(UseId use) const {
    return op(user(use)).parameters[at(use).parameter];
  }
  /// The `grad` node of a parameter or an input, if it has one. It does not count as a use.
  NodeId gradient(ValueId target) const;

  // Names, without their `%`. A new value has none.

  /// The text is valid until a value is named.
  std::string_view name(ValueId value) const { return names_.text(at(value).name); }
  /// The value that has the name, or had it last.
  ValueId find_value(std::string_view name) const { return names_.owner(name); }
  /// No value may have had the name.
  void set_name(ValueId value, std::string_view name) { at(value).name = names_.add(name, value); }
  void transfer_name(ValueId from, ValueId to);
  ValueNamer namer() const;

  /// Makes room for about so many more nodes.
  void reserve(std::size_t nodes);

  // Edits. They check nothing: that is the job of the verifier and of the rewriter.

  /// Adds a node before `position`, or at the end if that is absent.
  NodeId insert(const Operator& op, std::span<const Term> arguments, std::span<const Term> types,
                NodeId position = {});
  void move(NodeId node, NodeId position);
  void erase(NodeId node);
  void set_operand(UseId use, ValueId value);
  void set_type(ValueId value, const Term& type);
  void set_tags(NodeId node, const Tags& tags);

 private:
  using TermIndex = std::uint32_t;
  enum class Content : std::uint8_t { literal, value, list };

  struct Node {
    const Operator* op;
    std::uint64_t order = 0;  // 0 once erased
    NodeId previous = {}, next = {};
    std::uint32_t first_slot, slot_count = 0;
    std::uint32_t first_result, result_count;
    TermIndex tags = 0;
  };
  struct Value {
    NodeId definition;
    TermIndex type;
    NameTable::Offset name = 0;
    UseId first_use = {};
  };
  struct Slot {
    Content content = Content::literal;
    std::uint16_t parameter = 0;
    std::uint32_t index = 0;  // of the term, of the value, or of the list's first item
    NodeId user = {};
    UseId previous = {}, next = {};  // for a list, `next` is the end of its items
  };

  const Node& at(NodeId id) const { return nodes_[id.index]; }
  const Value& at(ValueId id) const { return values_[id.index]; }
  const Slot& at(UseId id) const { return slots_[id.index]; }
  Node& at(NodeId id) { return nodes_[id.index]; }
  Value& at(ValueId id) { return values_[id.index]; }
  Slot& at(UseId id) { return slots_[id.index]; }

  TermIndex intern(const Term& term);
  Term read(UseId use) const;
  void fill(UseId use, const Term& argument);
  void link(UseId use);
  void unlink(UseId use);
  void link(NodeId node, NodeId position);
  void unlink(NodeId node);
  void label(NodeId node);

  Header header_;
  std::vector<Node> nodes_;
  std::vector<Value> values_;
  std::vector<Slot> slots_;
  NodeId first_, last_, boundary_;
  std::size_t size_ = 0;
  std::size_t mutating_ = 0;
  std::size_t strided_ = 0;

  std::deque<Term> terms_{Term()};  // a deque, so that references outlive later insertions
  boost::unordered_flat_map<Term, TermIndex> term_indices_{{Term(), 0}};
  /// Spares hashing the content of a term that is a copy of an interned one.
  boost::unordered_flat_map<const void*, TermIndex> indices_by_identity_;
  NameTable names_;
  boost::unordered_flat_map<ValueId, NodeId> gradients_;
};

/// The operand whose storage `value` may share, as its operator's signature declares.
UseId aliased_use(const Graph& graph, ValueId value);

/// The line `return` of a verified graph.
inline NodeId output_of(const Graph& graph) {
  return graph.boundary() ? graph.previous(graph.boundary()) : graph.last();
}

/// The node's results as a list of terms.
List result_list(const Graph& graph, NodeId node);

/// How messages name a node: by its first result if that has a name, else by its operator.
std::string describe(const Graph& graph, NodeId node);

}  // namespace regraft::impl
