// The keywords of rule files, by where they stand. The grammars spell their own; these are for
// what guesses at text that does not parse.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>

#include "syntax/diagnostic.hpp"

namespace regraft::impl::keywords {

inline constexpr auto kStatements = std::to_array<std::string_view>(
    {"rule", "ensure",   "def",   "pattern", "option",   "use",      "stage",
     "then", "before",   "after", "follows", "provides", "requires", "conflicts",
     "op",   "describe", "type",  "literal", "tag",      "fields",   "phases"});
inline constexpr auto kModifiers =
    std::to_array<std::string_view>({"once", "required", "changes", "approximate"});
inline constexpr auto kClauses =
    std::to_array<std::string_view>({"where", "let", "for", "order", "offer"});
inline constexpr auto kEdits =
    std::to_array<std::string_view>({"insert", "let", "clone", "move", "replace", "redirect",
                                     "retype", "erase", "tag", "for", "if", "error"});
/// The clauses of `op` and `describe`, in the order in which they must stand.
inline constexpr auto kDescriptions = std::to_array<std::string_view>(
    {"is", "where", "gives", "strides", "covers", "holds", "axes", "means", "costs", "scratch"});
/// These join the parts of an expression, a clause or an edit.
inline constexpr auto kConnectives = std::to_array<std::string_view>(
    {"and", "or", "not", "in", "is", "if", "else", "while", "before", "after", "with", "to", "by"});

template <class Words = std::initializer_list<std::string_view>>
bool among(std::string_view word, const Words& words) {
  return std::ranges::find(words, word) != std::ranges::end(words);
}

/// Whether a line looks like the first of a statement. Line breaks mean nothing to the grammar, so
/// this is only a guess.
bool starts_statement(Where line);

}  // namespace regraft::impl::keywords
