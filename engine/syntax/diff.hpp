// Unified diffs of printed graphs.
#pragma once

#include <string>
#include <string_view>

namespace regraft {

/// The diff of two texts that end in a newline, or nothing if they are equal.
std::string unified_diff(std::string_view before, std::string_view after,
                         std::string_view before_name, std::string_view after_name);

}  // namespace regraft
