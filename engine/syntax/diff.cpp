// A patience diff. Nearly every line of a graph is unique, as it holds a value's name, so matching
// the unique lines gives a minimal diff in O(n log n), where Myers's would be quadratic in the
// number of changes.
#include "syntax/diff.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <span>
#include <vector>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

using Lines = std::span<const std::string_view>;
constexpr std::size_t kContext = 3;

/// Lines from `begin` up to `end` differ.
struct Change {
  LinePair begin, end;
};

/// Pairs the n-th occurrence of a line in one text with its n-th occurrence in the other.
std::vector<LinePair> equal_lines(Lines before, Lines after) {
  boost::unordered_flat_map<std::string_view, std::vector<std::size_t>> places;
  for (std::size_t i = after.size(); i-- > 0;) places[after[i]].push_back(i);
  std::vector<LinePair> pairs;
  for (std::size_t i = 0; i < before.size(); ++i) {
    const auto found = places.find(before[i]);
    if (found == places.end() || found->second.empty()) continue;
    pairs.push_back({i, found->second.back()});
    found->second.pop_back();
  }
  return pairs;
}

std::vector<LinePair> longest_increasing(const std::vector<LinePair>& pairs) {
  std::vector<std::size_t> tops;  // of each pile
  std::vector<std::size_t> previous(pairs.size());
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    const auto pile = std::ranges::lower_bound(tops, pairs[i].after, {},
                                               [&](std::size_t top) { return pairs[top].after; });
    if (pile != tops.begin()) previous[i] = *(pile - 1);
    (pile == tops.end() ? tops.emplace_back() : *pile) = i;
  }
  std::vector<LinePair> run(tops.size());
  for (std::size_t k = run.size(), i = tops.empty() ? 0 : tops.back(); k-- > 0; i = previous[i]) {
    run[k] = pairs[i];
  }
  return run;
}

std::vector<Change> changes(Lines before, Lines after) {
  std::vector<LinePair> kept = common_lines(before, after);
  kept.push_back({before.size(), after.size()});
  std::vector<Change> all;
  LinePair next;
  for (const LinePair& point : kept) {
    if (point.before > next.before || point.after > next.after) all.push_back({next, point});
    next = {point.before + 1, point.after + 1};
  }
  return all;
}

void print_hunk(std::string& out, Lines before, Lines after, std::span<const Change> hunk) {
  const auto print = [&out](char mark, Lines lines, std::size_t from, std::size_t to) {
    for (; from < to; ++from) (out += mark) += lines[from];
  };
  const LinePair begin = hunk.front().begin;
  const LinePair end = hunk.back().end;
  const std::size_t lead = std::min(kContext, begin.before);
  const std::size_t trail = std::min(kContext, before.size() - end.before);
  const auto range = [&](std::size_t from, std::size_t to) {
    const std::size_t count = to - from + lead + trail;
    return concat(from - lead + (count == 0 ? 0 : 1), ",", count);
  };
  out +=
      concat("@@ -", range(begin.before, end.before), " +", range(begin.after, end.after), " @@\n");
  std::size_t line = begin.before - lead;
  for (const Change& change : hunk) {
    print(' ', before, line, change.begin.before);
    print('-', before, change.begin.before, change.end.before);
    print('+', after, change.begin.after, change.end.after);
    line = change.end.before;
  }
  print(' ', before, line, line + trail);
}

}  // namespace

std::vector<LinePair> common_lines(Lines before, Lines after) {
  // One firing changes few lines, so what lies between the equal ends is usually short.
  const auto head =
      static_cast<std::size_t>(std::ranges::mismatch(before, after).in1 - before.begin());
  std::size_t tail = 0;
  while (head + tail < std::min(before.size(), after.size()) &&
         before[before.size() - 1 - tail] == after[after.size() - 1 - tail]) {
    ++tail;
  }
  const auto middle = [&](Lines lines) { return lines.subspan(head, lines.size() - head - tail); };
  std::vector<LinePair> kept;
  kept.reserve(before.size());
  for (std::size_t i = 0; i < head; ++i) kept.push_back({i, i});
  for (const LinePair& pair : longest_increasing(equal_lines(middle(before), middle(after))))
    kept.push_back({head + pair.before, head + pair.after});
  for (; tail > 0; --tail) kept.push_back({before.size() - tail, after.size() - tail});
  return kept;
}

std::string unified_diff(std::string_view before, std::string_view after,
                         std::string_view before_name, std::string_view after_name) {
  const auto old_lines = split_lines(before);
  const auto new_lines = split_lines(after);
  const std::vector<Change> all = changes(old_lines, new_lines);
  if (all.empty()) return {};
  std::string out = concat("--- ", before_name, "\n+++ ", after_name, "\n");
  for (auto first = all.begin(); first != all.end();) {
    auto last = std::adjacent_find(first, all.end(), [](const Change& a, const Change& b) {
      return b.begin.before - a.end.before > 2 * kContext;
    });
    if (last != all.end()) ++last;
    print_hunk(out, old_lines, new_lines, {first, last});
    first = last;
  }
  return out;
}

}  // namespace regraft::impl
