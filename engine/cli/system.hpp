// What the command needs from the operating system.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace regraft::cli {

/// $REGRAFT_RULES, else share/regraft/rules beside the folder of the executable.
std::filesystem::path standard_folder();

/// Replaces this process with the Python package's command line, or throws an `Error`.
[[noreturn]] void hand_over_to_python(std::span<char*> arguments);

/// Text on its way to a file, or to standard output if the path is "-". A file's text is written
/// beside it at once, and `publish` renames it into place. Both throw an `Error`.
class Output {
 public:
  Output(std::string path, std::string text);
  Output(Output&& other) noexcept;
  ~Output();

  void publish();

 private:
  [[noreturn]] void fail(int error) const;
  void write_all(int descriptor, std::string_view text) const;

  std::string path_;
  std::filesystem::path target_, temporary_;
  /// For a stream or a device, which cannot be renamed over.
  std::string pending_;
};

}  // namespace regraft::cli
