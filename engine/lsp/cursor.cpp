#include "lsp/cursor.hpp"

#include <algorithm>
#include <cctype>

#include "syntax/keywords.hpp"

namespace regraft::impl::lsp {
namespace {

using keywords::among;

bool joins_name(char byte) {
  const auto code = static_cast<unsigned char>(byte);
  return std::isalnum(code) != 0 || byte == '_' || byte == '.' || code >= 0x80;
}

const char* end_of(Where text) { return text.data() + text.size(); }

}  // namespace

Cursor::Cursor(const Document& in, const char* at)
    : document(in), place(at), statement(in.statement_at(at)) {
  const Where line = document.line_at(place);
  const std::vector<Lexeme> in_line = lex(line);
  const char* first = place;
  const char* last = place;
  while (first != line.data() && joins_name(first[-1])) --first;
  while (last != end_of(line) && joins_name(*last)) ++last;
  word = {first, last};
  if (word.starts_with("..") && place >= first + 2) word.remove_prefix(2);
  for (const auto& [category, text] : in_line) {
    if (place < text.data() || place > end_of(text)) continue;
    if (text.starts_with('"')) word = text;
    in_comment = category == Lexeme::Class::comment && place != text.data();
  }
  for (const Lexeme& token : statement == nullptr ? in_line : statement->tokens) {
    if (end_of(token.text) <= word.data()) before.push_back(token);
    if (token.text.data() < end_of(word)) continue;
    next = token.text;
    break;
  }
}

bool Cursor::has_passed(std::string_view token) const {
  int depth = 0;
  return std::ranges::any_of(before, [&](const Lexeme& each) {
    depth += int{among(each.text, {"(", "["})} - int{among(each.text, {")", "]"})};
    return depth == 0 && each.text == token;
  });
}

std::optional<Cursor::Call> Cursor::call() const {
  std::vector<Call> open;
  for (std::size_t i = 0; i < before.size(); ++i) {
    const Where token = before[i].text;
    if (among(token, {"(", "["})) {
      const std::size_t back = i > 1 && before[i - 1].text == "?" ? 2 : 1;
      const bool named = token == "(" && i > 0 && joins_name(before[i - back].text[0]) &&
                         before[i - back].category != Lexeme::Class::reserved;
      open.push_back({named ? before[i - back].text : Where()});
    } else if (open.empty()) {
      continue;
    } else if (among(token, {")", "]"})) {
      open.pop_back();
    } else if (token == ",") {
      ++open.back().position;
      open.back().label = {};
    } else if (token == "=") {
      open.back().label = open.back().labels.emplace_back(before[i - 1].text);
    }
  }
  if (!open.empty()) open.back().at_argument = among(previous(), {"(", ","});
  std::erase_if(open, [](const Call& call) { return call.name.empty(); });
  return open.empty() ? std::nullopt : std::optional(open.back());
}

}  // namespace regraft::impl::lsp
