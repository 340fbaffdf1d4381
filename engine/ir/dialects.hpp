// The operators, types and literals that have been declared.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ir/operator.hpp"

namespace regraft::impl {

/// The declaration of a type, such as `ptr<T>`, or of one literal, such as `channels_last`.
struct WordDeclaration {
  std::string name;
  /// The kind that a literal belongs to. Empty for a type.
  std::string kind = {};
  std::vector<std::string> parameters = {};
  /// The size of a type that can be a tensor's element, else 0.
  std::int64_t bytes = 0;
  /// The literal may carry an index, as `cuda:1` does.
  bool indexed = false;
  bool standard = false;

  bool is_type() const { return kind.empty(); }
  friend bool operator==(const WordDeclaration&, const WordDeclaration&) = default;
};

/// The declaration as a file spells it.
std::string to_string(const WordDeclaration& word);

/// A table of declarations. It can extend a parent, which it never changes, so that a graph file
/// can add to the dialects of a shared rule set. Declarations keep their addresses.
class Dialects {
 public:
  /// Holds only what is built in: `int`, `float`, `bool` and the structural operators.
  Dialects();
  explicit Dialects(std::shared_ptr<const Dialects> parent);
  Dialects(const Dialects&) = delete;
  Dialects& operator=(const Dialects&) = delete;

  /// The name must be new.
  Operator& declare(Operator op);
  void declare(WordDeclaration word);

  const Operator* find_operator(std::string_view name) const;
  /// The operator if this table itself declared it, for adding traits while loading.
  Operator* find_own_operator(std::string_view name);
  const Operator& structural(Role role) const;
  /// Looks `cuda:1` up as `cuda`.
  const WordDeclaration* find_word(std::string_view name) const;
  /// Whether signatures may use this name as a kind.
  bool has_kind(std::string_view name) const;
  /// Whether any operator has an argument of this name.
  bool has_parameter(std::string_view name) const;

  bool extends(const Dialects& other) const { return parent_.get() == &other; }
  std::size_t operator_count() const { return inherited_ + operators_.size(); }
  std::vector<std::string> operator_names() const;
  std::vector<std::string> word_names() const;
  std::vector<std::string> kind_names() const;

 private:
  std::shared_ptr<const Dialects> parent_;
  std::size_t inherited_ = 0;
  std::deque<Operator> operators_;
  boost::unordered_flat_map<std::string_view, Operator*> operators_by_name_;
  std::map<std::string, WordDeclaration, std::less<>> words_;
};

}  // namespace regraft::impl
