// What the command does differently on a terminal: colour and progress.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace regraft::impl::cli {

enum class Colour : std::uint8_t { bold = 1, red = 31, green = 32, yellow = 33, cyan = 36 };

/// These change text for standard output, if that is a terminal and NO_COLOR is not set.
std::string painted(std::string_view text, Colour colour);
std::string painted_diff(std::string_view diff);

/// One line on standard error, if that is a terminal. It is gone when the object is.
class Progress {
 public:
  explicit Progress(bool silent = false) : silent_(silent) {}
  Progress(const Progress&) = delete;
  ~Progress() { clear(); }

  void show(std::string_view status);
  /// The same, but skipped if the line has only just changed.
  void tick(std::string_view status);
  /// Before other output.
  void clear();

 private:
  std::chrono::steady_clock::time_point shown_at_;
  bool silent_;
  bool visible_ = false;
};

}  // namespace regraft::impl::cli
