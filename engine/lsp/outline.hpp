// Divides a rule file into statements, also where some of them do not parse.
#pragma once

#include <optional>
#include <vector>

#include "syntax/ast.hpp"
#include "syntax/lexer.hpp"

namespace regraft::impl::lsp {

struct Statement {
  /// From its keyword to its last token.
  Where text;
  /// The lines of comment right above it.
  Where comment;
  /// Without comments. There is at least one.
  std::vector<Lexeme> tokens;

  Where keyword() const { return tokens.front().text; }
  bool is_rule() const { return keyword() == "rule" || keyword() == "ensure"; }
  /// What it defines, describes or uses.
  std::vector<Where> names() const;
  /// Absent if it does not parse.
  std::optional<ast::Statement> syntax() const;
};

struct Outline {
  std::vector<Statement> statements;
  /// The first syntax error of each statement that has one.
  std::vector<Fault> faults;
};

Outline outline_of(Where text);

}  // namespace regraft::impl::lsp
