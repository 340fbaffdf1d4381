// The one data type of the engine. Arguments, types, tags and everything that a rule computes are
// terms. A term is immutable and cheap to copy, so terms can be shared between threads.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/id.hpp"
#include "ir/size.hpp"

namespace regraft::impl {

class Term;
using List = std::vector<Term>;

struct None {
  friend bool operator==(None, None) = default;
};

/// What cannot be determined: the truth of `s0 > 1`, or the shape of a pointer.
struct Unknown {
  friend bool operator==(Unknown, Unknown) = default;
};

/// Another graph of the same module.
struct GraphName {
  std::string name;
  friend bool operator==(const GraphName&, const GraphName&) = default;
};

struct Word;
struct TensorType;

class Term {
  template <class T, class... Options>
  static constexpr bool kOneOf = (std::same_as<T, Options> || ...);
  template <class T>
  static constexpr bool kInline =
      kOneOf<T, None, Unknown, bool, std::int64_t, double, ValueId, NodeId, UseId>;

 public:
  Term() = default;
  template <class T>
    requires kInline<T>
  Term(T value) : data_(value) {}
  Term(int value) : data_(std::int64_t{value}) {}
  Term(std::string text);
  Term(const char* text) : Term(std::string(text)) {}
  Term(Word word);
  Term(GraphName name);
  Term(List items);
  Term(TensorType type);
  /// A constant size becomes a plain integer.
  Term(Size size);

  /// The content if it is a `T`, else null.
  template <class T>
  const T* get() const {
    if constexpr (kInline<T>) {
      return std::get_if<T>(&data_);
    } else {
      const auto* shared = std::get_if<const T*>(&data_);
      return shared != nullptr ? *shared : nullptr;
    }
  }

  /// The content, which must be a `T`.
  template <class T>
  const T& as() const {
    if constexpr (kInline<T>) {
      return std::get<T>(data_);
    } else {
      return *std::get<const T*>(data_);
    }
  }

  template <class T>
  bool is() const {
    return get<T>() != nullptr;
  }

  /// Structural equality. `1` differs from `1.0`, and `0.0` from `-0.0`; a NaN equals itself.
  friend bool operator==(const Term& a, const Term& b) {
    if (a.data_.index() != b.data_.index()) return false;
    return a.owner_ || a.is<double>() ? a.equal_content(b) : a.data_ == b.data_;
  }
  friend std::size_t hash_value(const Term& term);

  /// The address of a compound term's content, which its copies share. Null for any other term.
  const void* identity() const { return owner_.get(); }

 private:
  template <class T>
  void own(T content);
  bool equal_content(const Term& other) const;

  // The owner is kept apart so that the variant is trivial, which makes copies several times
  // cheaper.
  std::variant<None, Unknown, bool, std::int64_t, double, ValueId, NodeId, UseId,
               const std::string*, const Word*, const GraphName*, const List*, const TensorType*,
               const Size*>
      data_;
  std::shared_ptr<const void> owner_;
};

/// A type or a literal that a dialect declares: `f32`, `ptr<i32>`, `cuda:1`.
struct Word {
  std::string name;
  List parameters = {};
  friend bool operator==(const Word&, const Word&) = default;
};

inline constexpr std::string_view kDefaultDevice = "cpu";
/// The name of the word that is a tensor type with no known rank. Its parameter is the dtype.
inline constexpr std::string_view kUnranked = "*";

struct TensorType {
  std::string dtype;
  List shape;
  std::string device{kDefaultDevice};
  /// A list of sizes, none where they are not recorded, or unknown.
  Term strides = {};
  friend bool operator==(const TensorType&, const TensorType&) = default;
};

/// The term as a size, if it is an integer or a symbolic one.
std::optional<Size> to_size(const Term& term);

/// The size that the term must be.
Size size_of(const Term& term);

/// Whether the type is `int`, `float` or `bool`.
bool is_number_type(const Term& type);

/// Whether the type is a tensor's, with no symbolic size.
bool has_fixed_shape(const Term& type);

/// Whether the term is an integer, a float or a truth value, and no symbol.
inline bool is_number(const Term& term) {
  return term.is<std::int64_t>() || term.is<double>() || term.is<bool>();
}

/// Whether the term is a value, or a list with a value in it.
bool holds_values(const Term& term);

/// The term with `replacement(value)` in the place of each value in it.
Term with_values_replaced(const Term& term, const std::function<ValueId(ValueId)>& replacement);

/// Whether a value of one type can stand for a value of the other, strides aside.
bool same_type(const Term& a, const Term& b);

/// Appends the term as graph files spell it. `name` spells the values in it, without their `%`.
using ValueNamer = std::function<std::string_view(ValueId)>;
void print(std::string& out, const Term& term, const ValueNamer& name = {});
std::string to_string(const Term& term, const ValueNamer& name = {});

}  // namespace regraft::impl
