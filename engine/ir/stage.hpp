// The points on the way from a model to a training step at which rules can run.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace regraft::impl {

enum class Stage : std::uint8_t { layout, capture, forward, step };

inline constexpr std::array<std::string_view, 4> kStageNames{"layout", "capture", "forward",
                                                             "step"};

inline std::string_view to_string(Stage stage) {
  return kStageNames.at(static_cast<std::size_t>(stage));
}

inline std::optional<Stage> find_stage(std::string_view name) {
  const auto* found = std::ranges::find(kStageNames, name);
  if (found == kStageNames.end()) return std::nullopt;
  return static_cast<Stage>(found - kStageNames.begin());
}

}  // namespace regraft::impl
