#include "syntax/keywords.hpp"

#include "syntax/lexer.hpp"

namespace regraft::impl::keywords {

bool starts_statement(Where line) {
  constexpr std::size_t kEnough = 200;  // bytes, for three tokens
  const std::vector<Lexeme> tokens = lex(line.substr(0, std::min(line.find('\n'), kEnough)));
  if (tokens.empty() || !among(tokens[0].text, kStatements)) return false;
  const Where keyword = tokens[0].text;
  if (keyword == "tag") return tokens.size() > 2 && tokens[2].text == ":";
  const bool indented = keyword.data() != line.data();
  if (tokens.size() == 1) return !indented;
  const Lexeme& next = tokens[1];
  if (next.category == Lexeme::Class::sign) return keyword == "rule";
  return !indented || (next.category != Lexeme::Class::reserved &&
                       among(keyword, {"rule", "ensure", "def", "option", "describe", "op"}));
}

}  // namespace regraft::impl::keywords
