// What the command needs from the operating system.
#pragma once

#include <chrono>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace regraft::impl::cli {

/// $REGRAFT_RULES, else share/regraft/rules beside the folder of the executable.
std::filesystem::path standard_folder();

/// $REGRAFT_PYTHON, else python3.
std::string python_command();

/// Replaces this process with the Python package's command line, or throws an `Error`.
[[noreturn]] void hand_over_to_python(std::span<char*> arguments);

/// The paths, with each folder replaced by the files below it that have one of the extensions.
/// Hidden folders are passed over. Throws an `Error` if that leaves nothing.
std::vector<std::filesystem::path> find_files(std::span<const std::string> paths,
                                              const std::vector<std::string>& extensions);

class StepTimer {
 public:
  /// The seconds since the last lap.
  double lap() {
    const auto start = std::exchange(last_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(last_ - start).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

/// Writes to standard output, or throws an `Error`.
void print_out(std::string text);

/// Replaces a file at once. An interrupt waits until it is done, and so leaves no temporary file.
void write_file(const std::string& path, std::string text);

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

}  // namespace regraft::impl::cli
