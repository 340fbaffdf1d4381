// The help for built-in functions and keywords. It is taken from the manual's pages, which the
// command carries, so the two cannot differ.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace regraft::impl::lsp {

struct Help {
  /// Text of the rule language, and whatever comes from a user's files.
  std::string code;
  /// Markdown.
  std::string prose = {};
};

/// The code has a line for each of its forms, as in `first(xs)`.
std::optional<Help> function_help(std::string_view name);

/// With `in_dialect`, its meaning in the declaration of an operator. Traits count as keywords.
std::optional<Help> keyword_help(std::string_view word, bool in_dialect);

/// Of the keyword that starts a statement of a rule file.
std::optional<Help> statement_help(std::string_view word);

}  // namespace regraft::impl::lsp
