// Most keywords are not reserved. As in the formatter, a word right after an operand is one.
#include "lsp/colours.hpp"

#include <algorithm>
#include <cctype>
#include <utility>

#include "syntax/keywords.hpp"

namespace regraft::impl::lsp {
namespace {

using namespace keywords;
using Class = Lexeme::Class;

std::string_view colour_of(const Lexeme& token, Where next, bool starts, bool after_operand) {
  const Where text = token.text;
  if (token.category == Class::comment) return "comment";
  if (token.category == Class::sign) return text == "=>" ? "keyword" : "";
  if (text[0] == '"') return "string";
  if (std::isdigit(static_cast<unsigned char>(text[0])) != 0) return "number";
  const bool joins = among(text, kModifiers) || among(text, kClauses) ||
                     among(text, kDescriptions) || among(text, kConnectives);
  if (token.category == Class::reserved || (starts && among(text, kStatements)) ||
      (after_operand && joins))
    return "keyword";
  if (among(next, {"(", "?"}) && next.data() == text.data() + text.size()) return "function";
  return among(text, {"true", "false", "none", "inf", "nan"}) ? "number" : "";
}

}  // namespace

std::vector<std::size_t> colours_of(const Document& document) {
  std::vector<std::size_t> numbers;
  if (document.is_graph()) return numbers;
  const std::vector<Lexeme> tokens = lex(document.text());
  const char* last = document.text().data();
  bool after_operand = false;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const Where text = tokens[i].text;
    const Statement* statement = document.statement_at(text.begin());
    const std::string_view colour =
        colour_of(tokens[i], i + 1 < tokens.size() ? tokens[i + 1].text : Where(),
                  statement != nullptr && statement->text.data() == text.data(), after_operand);
    if (tokens[i].category != Class::comment) {
      after_operand = tokens[i].category == Class::sign
                          ? among(text, {")", "]", "?"})
                          : colour != "keyword" || text == "order" || among(text, kModifiers);
    }
    if (colour.empty()) continue;
    const Where gap(std::exchange(last, text.begin()), text.begin());
    const auto lines = static_cast<std::size_t>(std::ranges::count(gap, '\n'));
    const std::size_t column = numbers.empty() ? document.range(text).start.character
                                               : width(gap.substr(gap.rfind('\n') + 1));
    const auto kind =
        static_cast<std::size_t>(std::ranges::find(kColours, colour) - kColours.begin());
    numbers.insert(numbers.end(), {lines, column, width(text), kind, 0});
  }
  return numbers;
}

}  // namespace regraft::impl::lsp
