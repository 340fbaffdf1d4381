#include "lsp/channel.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <csignal>

#include "ir/text.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::lsp {
namespace {

constexpr std::size_t kLargestMessage = std::size_t{1} << 28;
constexpr std::size_t kLongestLine = 4096;
constexpr int kWatchMilliseconds = 1000;

bool is_alive(int process) { return kill(process, 0) == 0 || errno == EPERM; }

/// A message that was longer than it said leaves its end before the next header.
std::optional<std::size_t> content_length(std::string line) {
  constexpr std::string_view kName = "content-length:";
  std::ranges::transform(line, line.begin(), [](unsigned char c) { return std::tolower(c); });
  const std::size_t at = line.rfind(kName);
  if (at == std::string::npos) return std::nullopt;
  const std::string_view digits = trimmed(std::string_view(line).substr(at + kName.size()));
  std::size_t length = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), length);
  if (error == std::errc() && end == digits.end() && length <= kLargestMessage) return length;
  throw Error(
      {.message = concat("a message's Content-Length must be a number of bytes, at most ",
                         kLargestMessage, ", not '", printable(digits.substr(0, 40)), "'")});
}

}  // namespace

void Channel::watch(int process) {
  // In a container, the editor's number names no process.
  if (process > 0 && is_alive(process)) editor_ = process;
}

bool Channel::fill() {
  std::array<char, std::size_t{1} << 16> chunk;  // NOLINT: it is written before it is read
  for (pollfd wanted{input_, POLLIN, 0}; !editor_ || is_alive(*editor_);) {
    if (poll(&wanted, 1, kWatchMilliseconds) <= 0) continue;
    const ssize_t count = read(input_, chunk.data(), chunk.size());
    if (count < 0 && (errno == EINTR || errno == EAGAIN)) continue;
    if (count > 0) buffer_.append(chunk.data(), static_cast<std::size_t>(count));
    return count > 0;
  }
  return false;
}

std::optional<std::string> Channel::line() {
  std::size_t end = 0;
  while ((end = buffer_.find('\n')) == std::string::npos) {
    if (buffer_.size() > kLongestLine) buffer_.erase(0, buffer_.size() - kLongestLine);
    if (!fill()) return std::nullopt;
  }
  std::string taken = buffer_.substr(0, end);
  buffer_.erase(0, end + 1);
  if (taken.ends_with('\r')) taken.pop_back();
  return taken;
}

std::optional<std::string> Channel::receive() {
  std::optional<std::size_t> length;
  while (true) {
    const std::optional<std::string> header = line();
    if (!header) return std::nullopt;
    if (header->empty() && length) break;
    if (const auto given = content_length(*header)) length = given;
  }
  while (buffer_.size() < *length) {
    if (!fill()) return std::nullopt;
  }
  std::string message = buffer_.substr(0, *length);
  buffer_.erase(0, *length);
  return message;
}

void Channel::send(std::string_view message) const {
  const std::string framed = concat("Content-Length: ", message.size(), "\r\n\r\n", message);
  for (std::string_view rest = framed; !rest.empty();) {
    const ssize_t written = write(output_, rest.data(), rest.size());
    if (written < 0 && errno != EINTR && errno != EAGAIN) return;
    if (written > 0) rest.remove_prefix(static_cast<std::size_t>(written));
    if (pollfd room{output_, POLLOUT, 0}; written < 0) poll(&room, 1, kWatchMilliseconds);
  }
}

}  // namespace regraft::impl::lsp
