// Most keywords are not reserved, so the parser says where statements and edits start. The rest
// follows from one bit of state: a word that comes right after an operand is a keyword.
#include "syntax/formatter.hpp"

#include <algorithm>
#include <initializer_list>
#include <set>
#include <vector>

#include "ir/text.hpp"
#include "syntax/ast.hpp"
#include "syntax/lexer.hpp"

namespace regraft::impl {
namespace {

using Class = Lexeme::Class;

constexpr std::size_t kStep = 2;
/// Edits line up under the first, which follows "  => ".
constexpr std::size_t kEditIndent = 5;
constexpr std::size_t kMostBlankLines = 2;

bool among(Where text, std::initializer_list<std::string_view> options) {
  return std::ranges::find(options, text) != options.end();
}

void collect_edits(const std::vector<ast::Action>& actions, std::set<const char*>& starts) {
  for (const ast::Action& action : actions) {
    starts.insert(action.where.data());
    collect_edits(action.body, starts);
    collect_edits(action.otherwise, starts);
  }
}

class Formatter {
 public:
  explicit Formatter(Where text) : lexemes_(lex(text)) {
    for (const ast::Statement& statement : ast::parse_rules(text, &statements_)) {
      if (const auto* rule = std::get_if<ast::Rule>(&statement))
        collect_edits(rule->actions, edits_);
    }
  }

  std::string format() && {
    for (at_ = 0; at_ < lexemes_.size(); ++at_) {
      while (next_ <= at_ || (following() && following()->category == Class::comment)) ++next_;
      const Lexeme& lexeme = lexemes_[at_];
      const bool comment = lexeme.category == Class::comment;
      if (const std::size_t breaks = breaks_before(); breaks > 0 || out_.empty()) {
        indent_ = indent_of(comment ? following() : &lexeme);
        out_.append(breaks, '\n').append(indent_, ' ');
      } else {
        out_ += comment ? "  " : tight(lexeme.text) ? "" : " ";
      }
      out_ += comment ? trimmed(lexeme.text) : lexeme.text;
      if (!comment) advance(lexeme);
    }
    return out_.empty() ? out_ : out_ + '\n';
  }

 private:
  struct Bracket {
    char sign;
    std::size_t indent;
  };

  bool starts_statement(Where token) const {
    return std::ranges::binary_search(statements_, token.data());
  }
  bool inside(char sign) const { return !open_.empty() && open_.back().sign == sign; }
  bool bare() const { return open_.empty() || inside('{'); }

  bool starts_clause(Where token) const {
    if (!bare() || edits_.contains(token.data())) return false;
    if (among(token, {"=>", "where", "let", "for"})) return true;
    if (among(token, {"order", "offer"}) && after_operand_ && !head_open_) return !in_signature();
    return in_signature() && after_operand_ &&
           among(token, {"is", "gives", "strides", "covers", "holds", "axes", "means", "costs",
                         "scratch"});
  }
  bool in_signature() const { return among(statement_, {"op", "describe"}); }

  /// The next token after the current one.
  const Lexeme* following() const { return next_ < lexemes_.size() ? &lexemes_[next_] : nullptr; }

  std::size_t breaks_before() const {
    if (at_ == 0) return 0;
    const Where token = lexemes_[at_].text;
    const auto given =
        static_cast<std::size_t>(std::count(lexemes_[at_ - 1].text.end(), token.begin(), '\n'));
    const bool own_line = starts_statement(token) ||
                          (edits_.contains(token.data()) && !among(previous_, {"=>", "{", "else"}));
    return std::clamp<std::size_t>(given, own_line ? 1 : 0, kMostBlankLines + 1);
  }

  std::size_t edit_indent() const { return kEditIndent + (kStep * open_.size()); }

  std::size_t indent_of(const Lexeme* first) const {
    if (first == nullptr || starts_statement(first->text)) return 0;
    const Where token = first->text;
    if (token == "}") return edit_indent() - kStep;
    if (among(token, {")", "]"})) return open_.back().indent;
    if (!bare()) return std::max(open_.back().indent, kStep) + kStep;
    if (edits_.contains(token.data())) return edit_indent();
    if (starts_clause(token)) return kStep;
    return part_indent_ + (previous_ == "," ? 2 * kStep : kStep);
  }

  /// Whether the colon has no space before it, as after a rule's name or in `xs[n:]`.
  bool tight_colon() const {
    return head_open_ || (inside('[') && (previous_ == "[" || following()->text == "]"));
  }

  bool tight(Where token) const {
    if (glue_ || among(token, {",", ")", "]", "!"}) || (token == ":" && tight_colon())) return true;
    if (token.starts_with('.') && token != "..") return true;
    if (token == "@") return previous_ == "]";
    if (among(token, {"(", "[", "?"})) return after_operand_;
    return (token == "=" && inside('(')) || (generic_ && among(token, {"<", ">"}));
  }

  void advance(const Lexeme& lexeme) {
    const Where token = lexeme.text;
    const bool starts = starts_statement(token);
    if (starts) {
      statement_ = token;
      part_indent_ = 0;
      head_open_ = among(token, {"rule", "ensure", "option", "tag"});
      generic_ = among(token, {"op", "type"});
    } else if (edits_.contains(token.data())) {
      part_indent_ = edit_indent();
    } else if (starts_clause(token)) {
      part_indent_ = kStep;
      generic_ = false;
    }
    glue_ = among(token, {"(", "[", ".."}) || (token == "-" && !after_operand_) ||
            (token == "@" && previous_ == "]") || (token == "=" && inside('(')) ||
            (token == "<" && generic_) || (token == ":" && !head_open_ && tight_colon());
    if (token == ":") head_open_ = false;
    if (among(token, {"(", "[", "{"})) open_.push_back({token[0], indent_});
    if (among(token, {")", "]", "}"})) open_.pop_back();
    after_operand_ = lexeme.category == Class::atom || among(token, {")", "]", "?", "!"}) ||
                     (token == ">" && generic_) ||
                     (lexeme.category == Class::word && !starts && !after_operand_ &&
                      !(token == "by" && previous_ == "order"));
    previous_ = token;
  }

  std::vector<Lexeme> lexemes_;
  std::vector<const char*> statements_;
  std::set<const char*> edits_;

  std::string out_;
  std::size_t at_ = 0, next_ = 0;
  /// The keyword of the current statement, and the last token.
  Where statement_, previous_;
  std::vector<Bracket> open_;
  /// Of the current line, and of the statement, clause or edit that it continues.
  std::size_t indent_ = 0, part_indent_ = 0;
  bool after_operand_ = false;
  /// The next token has no space before it.
  bool glue_ = false;
  /// The colon after a rule's or an option's name is yet to come.
  bool head_open_ = false;
  /// `<` and `>` are brackets.
  bool generic_ = false;
};

}  // namespace

std::string format_rules(Where text) {
  std::string formatted = Formatter(text).format();
  try {
    ast::parse_rules(formatted);
  } catch (const Fault& fault) {  // it points into text that is about to go
    throw Fault(text.substr(0, 0), concat("the formatted file would not read: ", fault.what()));
  }
  return formatted;
}

}  // namespace regraft::impl
