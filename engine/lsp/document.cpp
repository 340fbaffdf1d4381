#include "lsp/document.hpp"

#include <algorithm>
#include <utility>

#include "lsp/uri.hpp"

namespace regraft::impl::lsp {
namespace {

/// What one byte of UTF-8 adds to a count in UTF-16, and to a count of characters.
std::size_t units(char byte) {
  const auto code = static_cast<unsigned char>(byte);
  return (code & 0xc0U) == 0x80 ? 0 : code >= 0xf0 ? 2 : 1;
}
std::size_t characters(char byte) { return std::min<std::size_t>(units(byte), 1); }

/// The text after so many of them. It never starts inside a character.
Where skip(Where text, std::size_t count, std::size_t (*weight)(char)) {
  while (!text.empty() && weight(text[0]) <= count) {
    count -= weight(text[0]);
    text.remove_prefix(1);
  }
  return text;
}

}  // namespace

std::size_t width(Where text) {
  std::size_t count = 0;
  for (const char byte : text) count += units(byte);
  return count;
}

Document::Document(std::filesystem::path path, std::string bytes, std::string uri)
    : path_(std::move(path)),
      uri_(std::move(uri)),
      lead_(is_open() && bytes.starts_with("\xef\xbb\xbf") ? 1 : 0),
      text_(sources_.add(path_, std::move(bytes))),
      line_starts_{text_.data()} {
  for (const char& byte : text_) {
    if (byte == '\n') line_starts_.push_back(&byte + 1);
  }
  if (!is_graph()) outline_ = outline_of(text_);
}

std::string Document::uri() const { return is_open() ? uri_ : to_uri(path_); }

const Statement* Document::statement_at(const char* place) const {
  const auto next = std::ranges::upper_bound(outline_.statements, place, {},
                                             [](const Statement& s) { return s.text.data(); });
  return next == outline_.statements.begin() ? nullptr : &next[-1];
}

Where Document::line(std::size_t number) const {
  if (number >= line_starts_.size()) return text_.substr(text_.size());
  const Where rest(line_starts_[number], text_.end());
  return rest.substr(0, rest.find('\n'));
}

const char* Document::place(Position position) const {
  const std::size_t lead = position.line == 0 ? std::min(lead_, position.character) : 0;
  return skip(line(position.line), position.character - lead, units).data();
}

Position Document::position(const char* place) const {
  const auto start = std::ranges::upper_bound(line_starts_, place) - 1;
  const auto number = static_cast<std::size_t>(start - line_starts_.begin());
  return {number, (number == 0 ? lead_ : 0) + width({*start, place})};
}

Range Document::range(Where where) const {
  return {position(where.begin()), position(where.end())};
}

Where Document::subject(const Diagnostic& diagnostic) const {
  if (diagnostic.line == 0) return line(0);
  const Where rest = skip(line(diagnostic.line - 1), diagnostic.column - 1, characters);
  if (diagnostic.length > 0)
    return {rest.begin(), skip(rest, diagnostic.length, characters).begin()};
  // An editor hardly shows an empty range.
  const std::vector<Lexeme> tokens = lex(rest);
  return !tokens.empty() && tokens[0].text.data() == rest.data() ? tokens[0].text
                                                                 : rest.substr(0, 0);
}

}  // namespace regraft::impl::lsp
