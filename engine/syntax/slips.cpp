// The grammars stop at the first token that cannot be right. As line breaks mean nothing and most
// keywords are not reserved, that may be well past the mistake, and what they want there may be
// beside the point. So the statement's tokens are looked at once more, for the usual slips and for
// what people write because another language has it.
#include "syntax/slips.hpp"

#include <algorithm>
#include <cctype>
#include <optional>
#include <ranges>
#include <span>
#include <vector>

#include "ir/operator.hpp"
#include "ir/text.hpp"
#include "syntax/keywords.hpp"
#include "syntax/lexer.hpp"

namespace regraft::impl {
namespace {

using namespace keywords;
using Class = Lexeme::Class;

constexpr std::size_t kLongestQuote = 60;
/// How far from the position tokens are looked at, in bytes.
constexpr std::size_t kReach = 10'000;

struct Habit {
  std::string_view written, hint;
};

constexpr auto kSigns = std::to_array<Habit>({
    {"&&", "write 'and'"},
    {"&", "write 'and'"},
    {"||", "write 'or'"},
    {"!", "write 'not'"},
    {"~", "write 'not'"},
    {"===", "write '=='"},
    {"!==", "write '!='"},
    {"<>", "write '!='"},
    {"=<", "write '<='"},
    {"^", "a power is written with '**'"},
    {"::", "an operator's name has dots, as in aten.add.Tensor"},
    {"...", "'..' stands for the remaining arguments or items"},
    {"//", "a comment starts with #"},
    {"/*", "a comment starts with #"},
    {";", "nothing ends a statement or an edit; leave it out"},
    {"?", "a choice is written 'a if condition else b'"},
    {"'", "a string stands in double quotes"},
});

constexpr auto kWords = std::to_array<Habit>({
    {"when", "a rule's condition follows 'where'"},
    {"import", "'use' brings in another file"},
    {"include", "'use' brings in another file"},
    {"from", "'use' brings in another file"},
    {"elif", "write 'else if'"},
});

std::string_view hint_for(Where written, std::span<const Habit> habits) {
  const auto habit = std::ranges::find(habits, written, &Habit::written);
  return habit == habits.end() ? "" : habit->hint;
}

/// Whether one slip of the fingers, or the case of its letters, makes the keyword of the word.
bool resembles(Where word, std::string_view keyword) {
  std::string lower(word);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  if (lower == keyword) return word != keyword;
  if (word.size() < 3 || keyword.size() < 3) return false;
  std::string_view a = lower, b = keyword;
  while (!a.empty() && b.starts_with(a.front())) a.remove_prefix(1), b.remove_prefix(1);
  while (!a.empty() && b.ends_with(a.back())) a.remove_suffix(1), b.remove_suffix(1);
  return (a.size() <= 1 && b.size() <= 1) || (a.size() == 2 && b == std::string{a[1], a[0]});
}

std::string meant(Where word, std::span<const std::string_view> keywords) {
  const auto near = std::ranges::find_if(keywords, [word](Where k) { return resembles(word, k); });
  return near == keywords.end() ? "" : concat("did you mean '", *near, "'?");
}

const char* end_of(Where text) { return text.data() + text.size(); }

class Slip {
 public:
  Slip(std::string_view what, Where text, const char* position) : what_(what), text_(text) {
    const auto at = static_cast<std::size_t>(position - text.data());
    const std::size_t line = start_of_line(at);
    std::size_t start = line;
    for (; start > 0 && at - start < kReach; start = start_of_line(start - 1)) {
      if (start < line && starts_statement(text.substr(start))) break;
    }
    if (at - start > 2 * kReach) start = at;
    for (const Lexeme& token : lex(text.substr(start, at - start + kReach))) {
      if (token.category == Class::comment) continue;
      (end_of(token.text) <= position ? before_ : rest_).push_back(token);
    }
    found_ = rest_.empty() ? Where() : rest_[0].text;
    if (!found_.empty() && rest_[0].category != Class::sign) found_ = {position, end_of(found_)};
    if (starts_statement(text.substr(line))) separate_statements(text.data() + line);
  }

  Fault fault() const {
    if (!found_.empty() && std::iscntrl(static_cast<unsigned char>(found_[0])) != 0)
      return {found_, concat("expected ", what_, ", found the control character ", int{found_[0]})};
    for (const auto guess : {&Slip::unfinished, &Slip::foreign_sign, &Slip::in_head,
                             &Slip::in_expression, &Slip::in_signature, &Slip::misspelt}) {
      if (auto fault = (this->*guess)()) return *fault;
    }
    return expected(unclosed());
  }

 private:
  using Guess = std::optional<Fault>;

  std::size_t start_of_line(std::size_t at) const { return text_.substr(0, at).rfind('\n') + 1; }
  Where keyword() const { return before_.empty() ? Where() : before_[0].text; }
  Where previous(std::size_t back = 1) const {
    return before_.size() < back ? Where() : before_[before_.size() - back].text;
  }
  Where next() const { return rest_.size() > 1 ? rest_[1].text : Where(); }
  bool passed(Where token) const { return std::ranges::count(before_, token, &Lexeme::text) > 0; }
  bool in_rule() const { return among(keyword(), {"rule", "ensure"}); }
  bool wants_statement() const { return what_.ends_with("a declaration"); }
  bool wants_closer() const { return what_.starts_with("',' or") || among(what_, {"')'", "']'"}); }
  /// The grammar has taken what came before for a whole expression.
  bool after_operand() const { return wants_statement() || wants_closer() || what_ == "'=>'"; }

  bool starts_part() const {
    return among(found_, {"=>", "}"}) || among(found_, kClauses) || among(found_, kEdits) ||
           among(found_, kDescriptions);
  }

  /// The innermost bracket that is open, with the name before it.
  Where open_bracket() const {
    std::vector<Where> open;
    for (std::size_t i = 0; i < before_.size(); ++i) {
      const Where token = before_[i].text;
      const bool called = token == "(" && i > 0 && end_of(before_[i - 1].text) == token.data() &&
                          before_[i - 1].category != Class::sign;
      if (among(token, {"(", "[", "{"}))
        open.emplace_back(before_[called ? i - 1 : i].text.data(), end_of(token));
      if (among(token, {")", "]", "}"}) && !open.empty()) open.pop_back();
    }
    return open.empty() ? Where() : open.back();
  }

  std::string wanted() const {
    const Where open = open_bracket();
    const auto in_angles = [](const Lexeme& t) {
      return t.text == "<" && t.text.data()[-1] != ' ';
    };
    if (what_ != "',' or a closing bracket" || open.empty() ||
        std::ranges::any_of(before_ | std::views::drop(1), in_angles))
      return concat(what_);
    return open.ends_with('(') ? "',' or ')'" : "',' or ']'";
  }

  std::string unclosed() const {
    const Where open = open_bracket();
    const bool wanted =
        wants_closer() || what_.ends_with("'}'") || (what_ == "'else'" && open == "[");
    if (open.empty() || open.size() > kLongestQuote || !wanted) return {};
    const bool operand = !rest_.empty() && rest_[0].category != Class::sign &&
                         rest_[0].category != Class::reserved && !starts_next_ &&
                         !among(found_, kConnectives) && !starts_part();
    if (operand) return what_.starts_with("','") ? "is a comma missing before it?" : "";
    return concat("'", open, "' is still open");
  }

  Fault expected(const std::string& hint = {}) const {
    return {found_,
            concat("expected ", wanted(), ", found '", found_.size() > kLongestQuote ? "…" : found_,
                   "'"),
            hint};
  }

  static Fault unexpected(Where token, std::string_view hint) {
    return {token, concat("unexpected '", token.size() > kLongestQuote ? "…" : token, "'"),
            std::string(hint)};
  }

  /// The position is in a line that starts a statement. The mistake may still be the last one's.
  void separate_statements(const char* line) {
    const auto own =
        std::ranges::find_if(before_, [line](auto& t) { return t.text.data() >= line; });
    if (own == before_.begin()) return;
    // A keyword that has been recognised is no operand.
    swallowed_ = before_.end() - own == 1 && own->text != "then" && after_operand();
    starts_next_ = swallowed_ || own == before_.end();
    starts_next_ ? before_.erase(own, before_.end()) : before_.erase(before_.begin(), own);
  }

  /// A statement, a clause or an edit ends too early.
  Guess unfinished() const {
    const bool new_line = !found_.empty() && !before_.empty() &&
                          Where(previous().end(), found_.begin()).find('\n') != Where::npos;
    const Where end = before_.empty() ? text_.substr(text_.find_last_not_of(" \t\n") + 1, 0)
                                      : previous().substr(previous().size());
    if (new_line && what_ == "':'" && in_rule() && meant(found_, kModifiers).empty())
      return Fault(end, "expected ':' after the rule's name");
    const bool cut = new_line && starts_part() && !wants_statement() && what_ != "'=>'";
    if (!found_.empty() && !cut && !swallowed_ && (!starts_next_ || wants_statement())) return {};
    const std::string sequel = found_.empty() ? "nothing"
                               : starts_next_ ? "the next statement"
                                              : concat("'", found_, "'");
    if (const Where open = open_bracket(); !unclosed().empty())
      return Fault(
          open, concat("'", open, "' is not closed before ", found_.empty() ? "the end" : sequel));
    if (swallowed_)
      return Fault(previous(),
                   concat("expected more after '", previous(), "', but ", sequel, " follows"));
    return Fault(end, concat("expected ", wanted(), ", but ", sequel, " follows"),
                 what_ == "'else'" ? "a rule's condition follows 'where'" : "");
  }

  /// All the signs that stand together at the position, such as `==>`.
  Where signs() const {
    const auto joins = [](char c) { return Where("=<>-!&|/*.:").find(c) != Where::npos; };
    if (!joins(found_[0])) return found_;
    const char* first = found_.data();
    const char* last = first;
    while (first != text_.data() && joins(first[-1])) --first;
    while (last != end_of(text_) && joins(*last)) ++last;
    return {first, last};
  }

  Guess foreign_sign() const {
    const Where sign = signs();
    const bool marks_kind =
        among(sign, {"?", "!"}) && among(keyword(), {"op", "%"}) && !passed("is");
    if (const Where hint = hint_for(sign, kSigns); !hint.empty() && !marks_kind)
      return unexpected(sign, hint);
    if (in_rule() && !passed("=>") && among(sign, {"->", "-->", "==>", "→", "⇒"}))
      return Fault(sign, concat("expected '=>', found '", sign, "'"), unclosed());
    if (what_ == "'=>'" && found_ == "=" && next() == ">") return expected("leave out the space");
    if (sign == "=>" && keyword() == "def" && !passed("let"))
      return unexpected(sign, "without 'let', a function's body follows '='");
    if (sign == "=>" && previous(2) == "=>" && passed("where"))
      return unexpected(previous(2), "to compare, write '>='");
    if (previous(2) == "//" && after_operand())
      return unexpected(previous(2), hint_for("//", kSigns));
    if (found_ == "%" && among(what_, {"an argument", "a pattern"}))
      return expected("a rule's variables have no %");
    if (found_ == "*" && what_ == "an argument") return expected(concat(hint_for("...", kSigns)));
    if (found_ == "." && !next().empty() &&
        std::isdigit(static_cast<unsigned char>(next()[0])) != 0)
      return expected("a number starts with a digit, as in 0.5");
    if (keyword() == "use" && among(found_, {"/", "."}))
      return unexpected(found_, "a path stands in double quotes, and a library is lib.NAME");
    if (among(found_, {")", "]", "}"}) && open_bracket().empty() && after_operand())
      return unexpected(found_, "no bracket is open here");
    return {};
  }

  /// Before a statement's pattern or body.
  Guess in_head() const {
    if (in_rule() && what_ == "':'") {
      if (among(previous(), kModifiers) && before_.size() == 2)
        return unexpected(previous(), "the rule's name comes first");
      if (found_ == "," && among(next(), kModifiers)) return unexpected(found_, "leave it out");
      if (found_ == "(")
        return expected("a rule has no parameters: its pattern binds its variables");
      if (found_ == "-") return expected("a name holds letters, digits and _");
      if (const std::string hint = meant(found_, kModifiers); !hint.empty())
        return unexpected(found_, hint);
      if (next() == ":")
        return unexpected(found_, "a name is one word, and after it may stand " + join(kModifiers));
    }
    if (in_rule() && previous(2) == ":" && among(previous(), kModifiers))
      return unexpected(previous(), "it stands before the colon");
    if (keyword() == "def" && found_ == ":" && !passed("="))
      return expected(wants_closer() ? "parameters have no types" : "write: def f(x) = EXPRESSION");
    if (keyword() == "option" && what_.starts_with("':'"))
      return expected("write: option NAME: TYPE = DEFAULT");
    return {};
  }

  Guess in_expression() const {
    if (what_ == "'else'" && unclosed().empty())
      return expected("a rule's condition follows 'where'");
    if (what_.starts_with("'in'") && found_ == ",")
      return expected("several names stand in square brackets, as in 'for [a, b] in'");
    if (what_ == "'{'" && found_ == ":") return expected("a block of edits stands in braces");
    if (found_ == "not" && previous() == "is")
      return unexpected(found_, "write 'not a is PATTERN', or 'a != b'");
    if (!after_operand() || before_.empty() || among(keyword(), {"regraft", "graph", "%"}))
      return {};
    if (found_ == "not" && next() == "in") return unexpected(found_, "write 'not a in b'");
    if (previous() == "return" && among(previous(2), {"=>", "="}))
      return unexpected(previous(), "the expression stands alone");
    if (found_ == "=") return equals_sign();
    if (among(found_, {"<", "<=", ">", ">=", "==", "!="}) && passed("where"))
      return unexpected(found_, "comparisons do not chain; join them with 'and'");
    if (wants_closer()) return in_brackets();
    const auto bracket =
        std::ranges::find_if(rest_, [](auto& t) { return among(t.text, {"(", ")"}); });
    if (found_ == "," && bracket != rest_.end() && bracket->text == ")")
      return unexpected(found_, "is a '(' missing before it?");
    if (found_ == "," && in_rule() && passed("where"))
      return unexpected(found_, "join conditions with 'and'");
    if (found_ == "if" && what_ == "'=>'") return unexpected(found_, hint_for("when", kWords));
    return {};
  }

  Guess equals_sign() const {
    if (in_rule() && previous(2) == ":")
      return unexpected(found_, concat("to name a match, write '", previous(), " @ PATTERN'"));
    if (in_rule() && previous(2) == "=>")
      return unexpected(found_, concat("to bind a name, write 'let ", previous(), " = …'"));
    const auto last = std::find_if(before_.rbegin(), before_.rend(), [](const Lexeme& token) {
      return among(token.text, {"where", "if", "while", "let", "=>", "="});
    });
    if (last == before_.rend() || (what_ == "'=>'" && keyword() == "def")) return {};
    return unexpected(found_, "to compare, write '=='");
  }

  Guess in_brackets() const {
    if (!open_bracket().ends_with('(') || keyword() == "op") return {};
    if (found_ == "for") return unexpected(found_, "a comprehension stands in square brackets");
    if (found_ == ",") return unexpected(found_, "a list stands in square brackets");
    if (found_ == ":") return expected("an argument by name is written name=value");
    return {};
  }

  Guess in_signature() const {
    if (!among(keyword(), {"op", "describe"})) return {};
    if (found_ == ":" && what_ == "the argument's name")
      return expected("the kind comes first, as in 'Tensor x'");
    if (what_.starts_with("an operator's name") && next() == ":")
      return expected(concat(hint_for("::", kSigns)));
    if (!wants_statement()) return {};
    if (std::ranges::count(trait_flags(), found_, &TraitFlag::name) > 0)
      return unexpected(found_, "traits follow 'is', with commas between them");
    if (among(found_, kDescriptions))
      return unexpected(found_, "the clauses stand once each, in the order " + join(kDescriptions));
    return {};
  }

  Guess misspelt() const {
    if (!after_operand()) return {};
    if (what_ == "a declaration" && among(found_, kStatements))
      return expected("this belongs in a .rules file");
    if (previous(2) == "=>" && wants_statement()) {
      if (const std::string hint = meant(previous(), kEdits); !hint.empty())
        return unexpected(previous(), hint);
    }
    if (const Where hint = hint_for(found_, kWords); !hint.empty()) return unexpected(found_, hint);
    std::vector<std::string_view> possible;
    const auto allow = [&possible](bool fitting, const auto& words) {
      if (fitting) possible.insert(possible.end(), words.begin(), words.end());
    };
    allow(wants_statement(), kStatements);
    allow(among(keyword(), {"op", "describe"}), kDescriptions);
    allow(in_rule() && passed("=>"), kEdits);
    allow(in_rule() || among(keyword(), {"pattern", "def"}), kClauses);
    allow(in_rule() || among(keyword(), {"pattern", "def", "op", "describe"}), kConnectives);
    if (const std::string hint = meant(found_, possible); !hint.empty())
      return unexpected(found_, hint);
    if (!wants_statement() || !in_rule() || starts_next_) return {};
    if (among(found_, kEdits) || next() == "(" || next() == "=") {
      return unexpected(found_,
                        "after '=>' stands either one expression, or edits such as 'let z = …' and "
                        "'replace y with z', and then only 'where'");
    }
    return {};
  }

  std::string_view what_;
  Where text_;
  /// The statement's tokens before the position, and the file's from there on.
  std::vector<Lexeme> before_, rest_;
  /// Empty at the end of the text.
  Where found_;
  /// The position is at the start of the next statement, or just after its keyword.
  bool starts_next_ = false;
  /// The grammar has taken that statement's keyword for a name.
  bool swallowed_ = false;
};

}  // namespace

Fault diagnose_slip(std::string_view what, Where text, const char* position) {
  return Slip(what, text, position).fault();
}

}  // namespace regraft::impl
