// The tokens and combinators that the Spirit X3 grammars share.
//
// The grammars commit early: once a construct is recognised, each further part is wrapped in
// `need`, which reports what is missing instead of backtracking. So parsing is linear, and errors
// point at the first token that cannot be right.
#pragma once

#include <boost/spirit/home/x3.hpp>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/id.hpp"
#include "syntax/diagnostic.hpp"
#include "syntax/tokens.hpp"

namespace regraft::impl::grammar {

namespace x3 = boost::spirit::x3;

struct State {
  Where text;
  /// Finds the value that a `%name` stands for. Empty where there are no values.
  std::function<ValueId(Where)> resolve = {};
  /// Collects the places at which statements start, if it is given.
  std::vector<const char*>* starts = nullptr;
  int depth = 0;
};

State& state(const auto& context) { return x3::get<State>(context).get(); }

/// Matches its subject without skipping inside it, and gives the matched text.
template <class Subject>
struct Token : x3::parser<Token<Subject>> {
  using attribute_type = Where;
  static constexpr bool has_attribute = true;
  Subject subject;

  template <class Attribute>
  bool parse(const char*& first, const char* last, const auto& context, auto& /*rule*/,
             Attribute& attribute) const {
    x3::skip_over(first, last, context);
    const char* end = first;
    if (!subject.parse(end, last, x3::unused, x3::unused, x3::unused)) return false;
    if constexpr (std::same_as<Attribute, Where>) attribute = Where(first, end);
    first = end;
    return true;
  }
};

constexpr auto token(const auto& subject) {
  return Token<std::decay_t<decltype(x3::as_parser(subject))>>{{}, x3::as_parser(subject)};
}

/// Matches its subject or throws "expected WHAT".
template <class Subject>
struct Need : x3::unary_parser<Subject, Need<Subject>> {
  static constexpr bool is_pass_through_unary = true;
  constexpr Need(std::string_view description, const Subject& subject)
      : x3::unary_parser<Subject, Need>(subject), what(description) {}
  std::string_view what;

  bool parse(const char*& first, const char* last, const auto& context, auto& rule,
             auto& attribute) const {
    x3::skip_over(first, last, context);
    const char* start = first;
    if (this->subject.parse(first, last, context, rule, attribute)) return true;
    throw expected(what, state(context).text, start);
  }
};

constexpr auto need(std::string_view what, const auto& subject) {
  return Need(what, x3::as_parser(subject));
}

/// Bounds the recursion through its subject, so that no input can exhaust the stack.
template <class Subject>
struct Nested : x3::unary_parser<Subject, Nested<Subject>> {
  static constexpr bool is_pass_through_unary = true;
  constexpr explicit Nested(const Subject& subject) : x3::unary_parser<Subject, Nested>(subject) {}

  bool parse(const char*& first, const char* last, const auto& context, auto& rule,
             auto& attribute) const {
    if (++state(context).depth > kDeepestNesting) throw too_deep(Where(first, first));
    const bool matched = this->subject.parse(first, last, context, rule, attribute);
    --state(context).depth;
    return matched;
  }
};

constexpr auto nested(const auto& subject) { return Nested(subject); }

// Semantic actions. `act` calls a function with the rule's value and the matched attribute.

constexpr auto act(auto function) {
  return [function](const auto& context) {
    function(x3::_val(context), std::move(x3::_attr(context)));
  };
}

inline constexpr auto assign = act([](auto& value, auto part) { value = std::move(part); });
inline constexpr auto collect = act([](auto& all, auto part) { all.push_back(std::move(part)); });

constexpr auto set(auto member) {
  return act([member](auto& value, auto part) { value.*member = std::move(part); });
}

constexpr auto set(auto member, auto constant) {
  return [member, constant](const auto& context) { x3::_val(context).*member = constant; };
}

constexpr auto push(auto member) {
  return act([member](auto& value, auto part) { (value.*member).emplace_back(std::move(part)); });
}

/// One byte that passes a test. X3's own classes assert on bytes outside ASCII.
template <class Test>
struct Byte : x3::parser<Byte<Test>> {
  using attribute_type = x3::unused_type;
  static constexpr bool has_attribute = false;

  bool parse(const char*& first, const char* last, const auto&... /*unused*/) const {
    if (first == last || !Test()(static_cast<unsigned char>(*first))) return false;
    ++first;
    return true;
  }
};

template <class Test>
constexpr Byte<Test> byte(Test /*test*/) {
  return {};
}

inline constexpr auto digit = byte([](int c) { return c >= '0' && c <= '9'; });
inline constexpr auto in_line = byte([](int c) { return c != '\n'; });
inline constexpr auto no_break_space = x3::lit('\xc2') >> x3::lit('\xa0');
inline constexpr auto letter =
    byte([](int c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }) |
    (byte([](int c) { return c >= 0x80; }) - no_break_space);
inline constexpr auto word_byte = letter | digit;
inline constexpr auto identifier = letter >> *word_byte;

inline constexpr auto space =
    byte([](int c) { return c == ' ' || (c >= '\t' && c <= '\r'); }) | no_break_space;
inline constexpr auto skipper = space | ('#' >> *in_line);

constexpr auto keyword(const char* text) { return token(x3::lit(text) >> !(word_byte | '.')); }

/// Matches nothing, and gives the place of the next token.
inline constexpr auto here = token(x3::eps);
inline constexpr auto name = token(identifier);
inline constexpr auto dotted_name = token(identifier >> +('.' >> +word_byte));
inline constexpr auto field_name = token('.' >> identifier);
inline constexpr auto value_name = token('%' >> +(word_byte | '.'));
/// A device such as `cuda:1`.
inline constexpr auto indexed_name = token(identifier >> -(':' >> +digit));
/// Takes the letters that follow too, so that `12ab` is one bad token rather than two good ones.
inline constexpr auto unsigned_number = (digit >> *(((x3::lit('e') | 'E') >> (x3::lit('+') | '-')) |
                                                    word_byte | ('.' >> !x3::lit('.')))) |
                                        ((x3::lit("inf") | "nan") >> !word_byte);
inline constexpr auto quoted =
    token('"' >> *(('\\' >> in_line) | (in_line - '"' - '\\')) >> -x3::lit('"'));

inline constexpr auto reserved =
    token((x3::lit("insert") | "and" | "or" | "not" | "if" | "else" | "in" | "is" | "for" | "let" |
           "where" | "rule" | "clone" | "move" | "replace" | "redirect" | "retype" | "erase" |
           "tag" | "error") >>
          !word_byte);
inline constexpr auto variable = token(!reserved >> identifier);

/// `ptr<i32>` and `cuda:1`, told from comparisons and slices by having no spaces.
inline constexpr auto compound_word =
    token(identifier >> ((':' >> digit) | ('<' >> +(word_byte | ", " | ',' | '<') >> '>')));

/// Items between commas, with an optional last comma, and then the closing bracket.
constexpr auto items_until(char close, std::string_view what, const auto& item) {
  return *(!x3::lit(close) >> need(what, item) >>
           need("',' or a closing bracket", ',' | &x3::lit(close))) >>
         close;
}

/// Parses all of `state.text` or throws a `Fault`.
template <class Rule>
Rule::attribute_type parse_all(State& state, const Rule& rule, std::string_view what) {
  typename Rule::attribute_type result;
  const char* first = state.text.data();
  const auto whole = need(what, rule)[([&result](auto& c) { result = std::move(x3::_attr(c)); })];
  try {
    x3::phrase_parse(first, first + state.text.size(),
                     x3::with<State>(std::ref(state))[whole >> need("nothing more", x3::eoi)],
                     skipper);
  } catch (const ArithmeticError& error) {
    throw Fault(state.text.substr(0, 0), error.what());
  }
  return result;
}

}  // namespace regraft::impl::grammar
