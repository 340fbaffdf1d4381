#include "syntax/lexer.hpp"

#include "syntax/lexical_grammar.hpp"

namespace regraft::impl {

std::vector<Lexeme> lex(Where text) {
  using namespace grammar;
  using Class = Lexeme::Class;
  std::vector<Lexeme> all;
  const auto as = [&all](Class category, const auto& parser) {
    return token(parser)[(
        [&all, category](auto& context) { all.push_back({category, x3::_attr(context)}); })];
  };
  const auto flat = byte([](int c) { return c != '<' && c != '>'; });
  // A compound word is told from an expression by its spacing, so it stays whole.
  int depth = 0;
  const auto compound =
      &compound_word >> identifier >>
      ((':' >> +digit) | +(x3::lit('<')[([&depth] { ++depth; })] |
                           (x3::eps([&depth](const auto& /*context*/) { return depth > 0; }) >>
                            (x3::lit('>')[([&depth] { --depth; })] | flat))));
  const auto indexed_literal = identifier >> ":N" >> !word_byte;
  const auto signs =
      x3::lit("=>") | "->" | "==" | "!=" | "<=" | ">=" | "//" | "**" | ".." | in_line;
  const char* first = text.data();
  x3::phrase_parse(first, first + text.size(),
                   *(as(Class::comment, '#' >> *in_line) |
                     as(Class::atom, quoted | dotted_name | field_name | compound |
                                         indexed_literal | unsigned_number) |
                     as(Class::reserved, grammar::reserved) | as(Class::word, identifier) |
                     as(Class::sign, signs)),
                   space);
  return all;
}

}  // namespace regraft::impl
