// Named terms that ride on a node: its module, its placement, a host's id.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "ir/term.hpp"

namespace regraft::impl {

/// An immutable map, stored as one term so that a graph can intern it. Each entry is a word whose
/// only parameter is the tag's value, and the entries are sorted by name.
class Tags {
 public:
  static constexpr std::size_t kMost = 256;
  /// Whether the term is made of literals alone.
  static bool can_hold(const Term& value);

  Tags() = default;
  explicit Tags(Term entries) : entries_(std::move(entries)) {}

  const Term& term() const { return entries_; }
  std::span<const Term> entries() const;
  static const std::string& name(const Term& entry) { return entry.as<Word>().name; }
  static const Term& value(const Term& entry) { return entry.as<Word>().parameters[0]; }

  /// The value of a tag, or none.
  Term get(std::string_view name) const;
  /// A copy with one tag set. Setting a tag to none removes it.
  Tags with(const std::string& name, const Term& value) const;

  friend bool operator==(const Tags&, const Tags&) = default;

 private:
  Term entries_;
};

}  // namespace regraft::impl
