// Diffs of printed graphs.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace regraft::impl {

/// A line number in each of two texts.
struct LinePair {
  std::size_t before = 0, after = 0;
};

/// The lines that stay, in order.
std::vector<LinePair> common_lines(std::span<const std::string_view> before,
                                   std::span<const std::string_view> after);

/// The diff of two texts that end in a newline, or nothing if they are equal.
std::string unified_diff(std::string_view before, std::string_view after,
                         std::string_view before_name, std::string_view after_name);

}  // namespace regraft::impl
