// The files as the editor sees them: its buffers, and else what is on disk.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lsp/document.hpp"

namespace regraft::impl::lsp {

namespace fs = std::filesystem;

using DocumentPtr = std::shared_ptr<const Document>;

/// Without links, dots or a relative start.
fs::path identity(const fs::path& path);

/// A file's size and time, which tell whether it has changed.
struct Stamp {
  Stamp() = default;
  explicit Stamp(const fs::path& path);

  std::uintmax_t size = 0;
  fs::file_time_type time;
  friend bool operator==(const Stamp&, const Stamp&) = default;
};

class Files {
 public:
  /// Opens a buffer, or replaces its text.
  void put(const std::string& uri, const fs::path& path, std::string text);
  void close(const std::string& uri);
  /// By their URIs.
  const std::map<std::string, DocumentPtr>& buffers() const { return buffers_; }

  /// Null if it cannot be read. A file that has not changed gives the same document again.
  DocumentPtr find(const fs::path& path);
  /// The entries of a folder that have the extension, in order. Folders have none.
  const std::vector<fs::path>& list(const fs::path& folder, const std::string& extension);
  /// Until this is called, the disk is not asked the same question twice.
  void look_again();

 private:
  DocumentPtr read(const fs::path& path);

  std::map<std::string, DocumentPtr> buffers_;
  std::map<std::string, std::pair<Stamp, DocumentPtr>> on_disk_;
  std::map<std::string, DocumentPtr> found_;
  std::map<std::pair<std::string, std::string>, std::vector<fs::path>> listed_;
};

}  // namespace regraft::impl::lsp
