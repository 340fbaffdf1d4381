// Helpers for composing messages.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace regraft::impl {

inline void append(std::string& out, std::string_view text) { out += text; }
void append(std::string& out, std::integral auto number) { out += std::to_string(number); }

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string out;
  (append(out, parts), ...);
  return out;
}

template <class Range, class Show = std::identity>
std::string join(const Range& items, std::string_view separator = ", ", Show show = {}) {
  std::string out;
  std::string_view pending;
  for (const auto& item : items) {
    out += pending;
    append(out, std::invoke(show, item));
    pending = separator;
  }
  return out;
}

/// The lines of a text, each with its newline.
std::vector<std::string_view> split_lines(std::string_view text);

/// The text without the white space at its ends.
std::string_view trimmed(std::string_view text);

/// The text with each control character spelled as an escape, such as \x1b.
std::string printable(std::string_view text);

/// "1 result", "2 results".
std::string counted(std::size_t count, std::string_view noun);

/// "371.3MiB": rounded up, so that it can be given back as a budget.
std::string size_text(std::int64_t bytes);

/// "did you mean 'x'?" for the candidate nearest to `name`, or nothing if none is near.
std::string suggest(std::string_view name, std::span<const std::string> candidates);

}  // namespace regraft::impl
