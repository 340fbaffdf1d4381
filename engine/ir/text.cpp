#include "ir/text.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace regraft::impl {
namespace {

constexpr std::size_t kLongestName = 200;

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t substitute = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({substitute, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1));
    text.remove_prefix(lines.back().size());
  }
  return lines;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\n\v\f";
  constexpr std::string_view kNoBreakSpace = "\xc2\xa0";
  for (std::size_t before = 0; std::exchange(before, text.size()) != text.size();) {
    text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
    text = text.substr(0, text.find_last_not_of(kSpace) + 1);
    if (text.starts_with(kNoBreakSpace)) text.remove_prefix(kNoBreakSpace.size());
    if (text.ends_with(kNoBreakSpace)) text.remove_suffix(kNoBreakSpace.size());
  }
  return text;
}

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string out;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || code == 0x7f) {
      out += {'\\', 'x', kDigits[code / 16], kDigits[code % 16]};
    } else {
      out += letter;
    }
  }
  return out;
}

std::string size_text(std::int64_t bytes) {
  std::int64_t unit = std::int64_t{1} << 40;
  for (const std::string_view name : {"TiB", "GiB", "MiB", "KiB"}) {
    if (bytes >= unit) {
      const std::int64_t tenths = (bytes / unit * 10) + (((bytes % unit * 10) + unit - 1) / unit);
      return concat(tenths / 10, ".", tenths % 10, name);
    }
    unit /= 1024;
  }
  return concat(bytes);
}

std::string counted(std::size_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

std::string suggest(std::string_view name, std::span<const std::string> candidates) {
  if (name.size() > kLongestName) return {};
  std::pair<std::size_t, std::string_view> best{std::min<std::size_t>(name.size() / 3, 2) + 2, {}};
  for (const std::string_view candidate : candidates) {
    const std::size_t gap =
        std::max(name.size(), candidate.size()) - std::min(name.size(), candidate.size());
    if (candidate == name || gap > best.first) continue;  // the distance is at least the gap
    const std::size_t distance = edit_distance(name, candidate);
    if (distance < name.size()) best = std::min(best, {distance, candidate});
  }
  return best.second.empty() ? "" : concat("did you mean '", best.second, "'?");
}

}  // namespace regraft::impl
