// The texts that have been read. Everything parsed from them points into them.
#pragma once

#include <deque>
#include <filesystem>
#include <istream>
#include <string>
#include <string_view>

#include "syntax/diagnostic.hpp"

namespace regraft::impl {

bool is_utf8(std::string_view bytes);

class Sources {
 public:
  /// Keeps `bytes` as UTF-8 with "\n" line ends and no byte order mark, and returns that text.
  /// UTF-16 with a mark is converted, and bytes that are not UTF-8 are read as Latin-1.
  /// For a part of a file, `first_line` is the number that messages give its first line.
  std::string_view add(std::string name, std::string bytes, std::size_t first_line = 1);
  std::string_view read(const std::filesystem::path& path);
  std::string_view read(std::string name, std::istream& stream);

  /// All the texts in one, each after its name and length.
  std::string contents() const;

  Diagnostic diagnose(const Fault& fault, Severity severity = Severity::error) const;
  /// "file:line"
  std::string location(Where where) const;

  /// `text` with the line ends and the byte order mark of the file that `original` lies in.
  std::string saved_like(Where original, std::string_view text) const;

 private:
  struct File {
    std::string name;
    std::string text;
    std::size_t first_line;
    bool marked, crlf;
  };
  const File* file_of(Where where) const;

  std::deque<File> files_;
};

}  // namespace regraft::impl
