// Splits a rule or dialect file into tokens and comments, as the grammars see them.
#pragma once

#include <cstdint>
#include <vector>

#include "syntax/diagnostic.hpp"

namespace regraft::impl {

struct Lexeme {
  /// A word is a name or a keyword that is not reserved. An atom is any other operand.
  enum class Class : std::uint8_t { comment, reserved, word, atom, sign };
  Class category;
  Where text;
};

/// The text must have been parsed without a fault.
std::vector<Lexeme> lex(Where text);

}  // namespace regraft::impl
