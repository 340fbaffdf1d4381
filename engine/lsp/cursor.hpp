// What surrounds one place in a file, as far as its tokens tell.
#pragma once

#include <optional>
#include <vector>

#include "lsp/document.hpp"

namespace regraft::impl::lsp {

struct Cursor {
  /// A call whose brackets are open.
  struct Call {
    Where name;
    /// Of the argument at the cursor. The label is empty for a positional one.
    std::size_t position = 0;
    Where label = {};
    /// The labels before it.
    std::vector<Where> labels = {};
    /// The cursor is where an argument starts.
    bool at_argument = false;
  };

  Cursor(const Document& in, const char* at);

  /// The first token of the statement, if that lies before the word.
  Where keyword() const { return before.empty() ? Where() : before.front().text; }
  Where previous() const { return before.empty() ? Where() : before.back().text; }
  /// Whether the token stands before the word, outside all brackets.
  bool has_passed(std::string_view token) const;
  std::optional<Call> call() const;

  const Document& document;
  const char* place;
  /// Null in a graph, and before the first statement.
  const Statement* statement;
  /// The name that the place touches, with its dots, or the string that it lies in. May be empty.
  Where word;
  /// The statement's tokens before the word, and the one after it.
  std::vector<Lexeme> before;
  Where next;
  bool in_comment = false;
};

}  // namespace regraft::impl::lsp
