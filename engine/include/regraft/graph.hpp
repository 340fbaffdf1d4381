// Graphs and their parts. All are immutable, cheap to copy and safe to share between threads, and
// each keeps what it refers to alive, except the arguments of a `NativeFunction`. One that was
// moved from can only be assigned or destroyed. Any other misuse throws an `Error`.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "regraft/diagnostic.hpp"

namespace regraft::impl {
struct Access;
class Graph;
}  // namespace regraft::impl

#pragma GCC visibility push(default)
namespace regraft {

class Node;
class Term;

/// One result of a node.
class Value {
 public:
  /// Without its `%`.
  std::string name() const;
  Term type() const;
  Node definition() const;
  /// Which of its definition's results it is.
  std::size_t index() const;
  /// In execution order, and once for each use.
  std::vector<Node> users() const;
  friend bool operator==(const Value&, const Value&) = default;

 private:
  friend impl::Access;
  Value() = default;
  std::shared_ptr<const impl::Graph> graph_;
  std::uint32_t index_ = 0;
};

using Tags = std::map<std::string, Term>;

/// One line of a graph.
class Node {
 public:
  /// Such as "aten.mm", or one of "param", "input", "constant", "return", "backward" and "grad".
  std::string op() const;
  /// One for each parameter of the operator, defaults included.
  std::vector<Term> arguments() const;
  std::vector<Value> results() const;
  Tags tags() const;
  /// As a graph file spells it, without its tags.
  std::string text() const;
  friend bool operator==(const Node&, const Node&) = default;

 private:
  friend impl::Access;
  Node() = default;
  std::shared_ptr<const impl::Graph> graph_;
  std::uint32_t index_ = 0;
};

/// An argument, a type, a tag, or anything else that a rule computes.
class Term {
 public:
  /// A `word` is a declared type or literal, such as `ptr<i32>`, and a `size` a symbolic one.
  enum class Kind : std::uint8_t {
    none,
    unknown,
    boolean,
    integer,
    real,
    string,
    list,
    word,
    tensor_type,
    size,
    graph,
    value,
    node,
  };

  Term();
  template <std::integral T>
  Term(T number) : Term(std::same_as<T, bool> ? flag(number != T()) : whole(widened(number))) {}
  Term(double number);
  /// It must be UTF-8.
  Term(std::string text);
  Term(const char* text) : Term(std::string(text)) {}
  Term(const Value& value);
  Term(const Node& node);
  static Term list(const std::vector<Term>& items);
  /// As graph files spell it: `ptr<i32>`, `f32[2, s0]`, `@body`, or `?` for the unknown.
  static Term parse(std::string_view text);

  Kind kind() const;
  bool as_bool() const;
  std::int64_t as_int() const;
  /// Also takes an integer.
  double as_double() const;
  std::string as_string() const;
  Value as_value() const;
  /// Also takes a value, and gives its definition.
  Node as_node() const;
  /// Of a word or a graph, or the element type of a tensor type.
  std::string name() const;
  /// The items of a list, the parameters of a word, or the shape of a tensor type.
  std::vector<Term> items() const;
  /// As graph files spell it.
  std::string text() const;
  /// `1` differs from `1.0`.
  bool operator==(const Term& other) const;

 private:
  friend impl::Access;
  struct Data;
  explicit Term(std::shared_ptr<const Data> data) : data_(std::move(data)) {}
  static Term flag(bool truth);
  static Term whole(std::int64_t number);
  static Term whole(std::uint64_t number);
  template <class T>
  static auto widened(T number) {
    return static_cast<std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>>(
        number);
  }
  std::shared_ptr<const Data> data_;
};

/// A use of a value, between two positions in `Graph::nodes`.
struct Edge {
  std::size_t source = 0, target = 0;
  /// Counts the values among the target's arguments.
  std::size_t operand = 0;
  friend bool operator==(const Edge&, const Edge&) = default;
};

/// A verified graph, with the others of its file.
class Graph {
 public:
  std::string name() const;
  /// In execution order.
  std::span<const Node> nodes() const;
  /// Where the node stands in `nodes`.
  std::size_t position(const Node& node) const;
  std::span<const Edge> edges() const;
  std::span<const Edge> edges_into(std::size_t position) const;
  std::span<const Edge> edges_from(std::size_t position) const;
  /// All graphs of its file, in which a nested graph comes before those that name it.
  std::vector<Graph> file() const;
  /// The whole file, in canonical form.
  std::string text() const;

 private:
  friend impl::Access;
  struct Data;
  Graph() = default;
  std::shared_ptr<const Data> data_;
};

}  // namespace regraft
#pragma GCC visibility pop
