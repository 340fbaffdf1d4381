#include "ir/text.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace regraft {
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

}  // namespace regraft
