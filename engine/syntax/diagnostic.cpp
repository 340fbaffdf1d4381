#include "syntax/diagnostic.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "ir/text.hpp"

namespace regraft {
namespace {

using impl::concat;

constexpr std::size_t kContext = 100;  // characters shown on each side of the caret

/// The line and a caret under it. A long line is cut to the part around the caret.
std::string excerpt(const Diagnostic& diagnostic) {
  const std::size_t first = diagnostic.column > kContext ? diagnostic.column - kContext : 1;
  std::string text = first > 1 ? "..." : "";
  std::string marks(text.size(), ' ');
  std::size_t column = 0;
  for (const char byte : diagnostic.line_text) {
    const auto code = static_cast<unsigned char>(byte);
    const bool starts_character = (code & 0xc0U) != 0x80;
    column += starts_character ? 1 : 0;
    if (column < first) continue;
    if (column > diagnostic.column + kContext) {
      text += "...";
      break;
    }
    text += code < 0x20 || code == 0x7f ? ' ' : byte;
    if (starts_character && column < diagnostic.column) marks += ' ';
  }
  marks += '^';
  marks.append(std::clamp<std::size_t>(diagnostic.length, 1, kContext) - 1, '~');
  return concat("\n  ", text, "\n  ", marks);
}

}  // namespace

std::string render(const Diagnostic& diagnostic) {
  std::string out = diagnostic.file.empty() ? "regraft" : diagnostic.file;
  if (diagnostic.line != 0) out += concat(":", diagnostic.line, ":", diagnostic.column);
  constexpr std::array kLabels{": error: ", ": warning: ", ": note: "};
  out += kLabels.at(static_cast<std::size_t>(diagnostic.severity));
  out += diagnostic.message;
  if (diagnostic.line != 0) out += excerpt(diagnostic);
  if (!diagnostic.hint.empty()) out += "\n  hint: " + diagnostic.hint;
  return out;
}

Error::Error(std::vector<Diagnostic> diagnostics)
    : std::runtime_error(impl::join(diagnostics, "\n", render)),
      diagnostics_(std::move(diagnostics)) {}

}  // namespace regraft
