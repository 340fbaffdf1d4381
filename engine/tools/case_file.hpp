// A `.cases` file with the files that it names, and what an update makes of them.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "syntax/source.hpp"
#include "tools/cases.hpp"

namespace regraft::impl {

/// Whether the path is that of an ONNX model, which only a host can read.
bool is_model(const std::filesystem::path& path);

class CaseFile {
 public:
  /// Throws an `Error`.
  explicit CaseFile(std::filesystem::path path);
  CaseFile(const CaseFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  const std::vector<Case>& cases() const { return cases_; }
  Sources& sources() { return sources_; }

  /// A section's content. An inline graph gets the file's version, and keeps its line numbers.
  Where content(const Section& section);
  std::filesystem::path resolve(Where name) const { return path_.parent_path() / name; }

  /// The case's rule sets, as the loader takes them.
  std::vector<std::string> sets(const Case& given) const;

  /// Notes that the case should expect this text from now on.
  void expect(const Case& given, std::string text);
  /// The files that those notes change, each with its new bytes.
  std::map<std::filesystem::path, std::string> updates();

 private:
  std::filesystem::path path_;
  Sources sources_;
  Where text_;
  std::vector<Case> cases_;
  std::map<const Case*, std::string> expectations_;
};

}  // namespace regraft::impl
