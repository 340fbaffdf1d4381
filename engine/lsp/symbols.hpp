// The names that one place in a file can see, as `sema/scope.hpp` has them. They come from the
// files' outlines, so they are there while a file does not load.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <set>
#include <vector>

#include "lsp/snapshot.hpp"

namespace regraft::impl::lsp {

struct Symbol {
  enum class Kind : std::uint8_t {
    op,
    description,  // an operator's name after `describe`
    word,         // a type or a literal
    tag,
    phase,
    function,
    constant,
    pattern,
    option,
    field
  };

  Kind kind;
  Where name;
  const Statement* statement;
  const Document* document;
};

class Symbols {
 public:
  Symbols(Files& files, const Snapshot& snapshot, const char* place);

  /// A later one hides an earlier one.
  const std::vector<Symbol>& all() const { return all_; }
  const Symbol* find(Where name, std::initializer_list<Symbol::Kind> kinds) const;
  /// As declared, with the traits that its descriptions add.
  std::optional<Operator> find_operator(Where name) const;

 private:
  /// Operators, words, tags and phases belong to all files, and the rest to some.
  enum class Reach : std::uint8_t { everywhere, public_names, all_names };

  void add(const Statement& statement, const Document& document, Reach reach);
  void add_used(const Statement& use, const Document& user, std::size_t depth);

  Files& files_;
  const fs::path& standard_folder_;
  std::set<const Document*> used_;
  std::vector<Symbol> all_;
};

}  // namespace regraft::impl::lsp
