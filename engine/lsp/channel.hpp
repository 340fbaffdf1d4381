// The protocol's framing: each message is some lines of header, an empty line, and so many bytes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace regraft::impl::lsp {

class Channel {
 public:
  Channel(int input, int output) : input_(input), output_(output) {}

  /// The next message, or nothing once the editor has gone. Whatever precedes a Content-Length is
  /// passed over. Throws an `Error` for a length after which no next message can be found.
  std::optional<std::string> receive();
  /// What an editor that has gone does not read is dropped.
  void send(std::string_view message) const;
  /// Also takes the end of that process for the editor's, as its children may hold the pipe open.
  void watch(int process);

 private:
  bool fill();
  std::optional<std::string> line();

  int input_, output_;
  std::optional<int> editor_;
  std::string buffer_;
};

}  // namespace regraft::impl::lsp
