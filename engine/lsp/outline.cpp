// The parser says where the statements of a sound file start. A broken file is cut at the lines
// that look like a start, and each piece is parsed alone, so one mistake costs one statement.
#include "lsp/outline.hpp"

#include <algorithm>

#include "ir/text.hpp"
#include "syntax/keywords.hpp"

namespace regraft::impl::lsp {
namespace {

using keywords::among;

constexpr std::size_t kMostFaults = 50;

bool is_name(const Lexeme& token) {
  return token.category == Lexeme::Class::word || token.category == Lexeme::Class::atom;
}

std::vector<Where> pieces_of(Where text) {
  std::vector<Where> pieces;
  for (const Where line : split_lines(text)) {
    if (pieces.empty() || keywords::starts_statement(line)) pieces.push_back(line);
    pieces.back() = Where(pieces.back().begin(), line.end());
  }
  return pieces;
}

std::vector<const char*> find_starts(Where text, std::vector<Fault>& faults) {
  std::vector<const char*> starts;
  try {
    ast::parse_rules(text, &starts);
    return starts;
  } catch (const Fault&) {
    starts.clear();
  }
  for (const Where piece : pieces_of(text)) {
    const std::size_t before = starts.size();
    try {
      ast::parse_rules(piece, &starts);
    } catch (const Fault& fault) {
      if (faults.size() < kMostFaults) faults.push_back(fault);
      // A statement that starts within a piece, and fails, is the rest of the one before.
      if (starts.size() > before + 1) starts.pop_back();
    }
  }
  return starts;
}

/// `gap` is what lies between two statements.
Where comment_in(Where gap, bool starts_file) {
  std::vector<Where> lines = split_lines(gap.substr(0, gap.rfind('\n') + 1));
  if (!starts_file && !lines.empty()) lines.erase(lines.begin());
  auto first = lines.end();
  while (first != lines.begin() && trimmed(first[-1]).starts_with('#')) --first;
  return first == lines.end() ? Where() : Where(first->begin(), lines.back().end());
}

}  // namespace

std::vector<Where> Statement::names() const {
  const bool several = among(keyword(), {"describe", "fields", "phases", "literal", "before",
                                         "after", "follows", "requires", "conflicts"});
  std::vector<Where> all;
  for (std::size_t i = keyword() == "literal" ? 3 : 1; i < tokens.size(); i += 2) {
    const Where name = tokens[i].text;
    if (!is_name(tokens[i])) break;
    all.push_back(name.starts_with('"') ? name : name.substr(0, name.find_first_of(":<")));
    if (!several || i + 1 == tokens.size() || tokens[i + 1].text != ",") break;
  }
  return all;
}

std::optional<ast::Statement> Statement::syntax() const try {
  return std::move(ast::parse_rules(text).front());
} catch (const Fault&) {
  return std::nullopt;
}

Outline outline_of(Where text) {
  Outline outline;
  std::vector<const char*> starts = find_starts(text, outline.faults);
  starts.push_back(text.data() + text.size());
  const char* end = text.data();
  for (std::size_t i = 0; i + 1 < starts.size(); ++i) {
    std::vector<Lexeme> tokens = lex({starts[i], starts[i + 1]});
    std::erase_if(tokens, [](const Lexeme& t) { return t.category == Lexeme::Class::comment; });
    if (tokens.empty()) continue;
    const Where comment = comment_in({end, starts[i]}, end == text.data());
    end = tokens.back().text.data() + tokens.back().text.size();
    outline.statements.push_back({{starts[i], end}, comment, std::move(tokens)});
  }
  return outline;
}

}  // namespace regraft::impl::lsp
