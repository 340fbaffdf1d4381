#include "cli/terminal.hpp"

#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl::cli {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";
constexpr std::chrono::milliseconds kTick{100};

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool is_terminal(int descriptor) { return isatty(descriptor) != 0 && variable("TERM") != "dumb"; }

bool wants_colour() { return variable("NO_COLOR").empty() && is_terminal(STDOUT_FILENO); }

std::string escape(std::string_view text, Colour colour) {
  return concat("\x1b[", static_cast<int>(colour), "m", text, "\x1b[0m");
}

}  // namespace

std::string painted(std::string_view text, Colour colour) {
  return wants_colour() ? escape(text, colour) : std::string(text);
}

std::string painted_diff(std::string_view diff) {
  if (!wants_colour()) return std::string(diff);
  std::string out;
  bool in_hunk = false;
  for (const std::string_view line : split_lines(diff)) {
    in_hunk = in_hunk || line[0] == '@';
    const Colour colour = !in_hunk         ? Colour::bold
                          : line[0] == '@' ? Colour::cyan
                          : line[0] == '-' ? Colour::red
                                           : Colour::green;
    out +=
        line[0] == ' ' ? std::string(line) : escape(line.substr(0, line.size() - 1), colour) + '\n';
  }
  return out;
}

void Progress::show(std::string_view status) {
  if (silent_) return;
  shown_at_ = std::chrono::steady_clock::now();
  if (!is_terminal(STDERR_FILENO)) return;
  std::cerr << concat(kEraseLine, status, "…");
  visible_ = true;
}

void Progress::tick(std::string_view status) {
  if (std::chrono::steady_clock::now() - shown_at_ >= kTick) show(status);
}

void Progress::clear() {
  if (std::exchange(visible_, false)) std::cerr << kEraseLine;
}

}  // namespace regraft::impl::cli
