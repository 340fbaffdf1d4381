#include "lsp/files.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace regraft::impl::lsp {

fs::path identity(const fs::path& path) {
  std::error_code unresolved;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path, unresolved), unresolved);
  return unresolved ? path : resolved;
}

Stamp::Stamp(const fs::path& path) {
  std::error_code missing;
  size = fs::file_size(path, missing);
  time = fs::last_write_time(path, missing);
}

void Files::put(const std::string& uri, const fs::path& path, std::string text) {
  buffers_[uri] = std::make_shared<const Document>(identity(path), std::move(text), uri);
  look_again();
}

void Files::close(const std::string& uri) {
  buffers_.erase(uri);
  look_again();
}

void Files::look_again() {
  found_.clear();
  listed_.clear();
}

DocumentPtr Files::find(const fs::path& path) {
  const auto [entry, is_new] = found_.try_emplace(path.native());
  if (is_new) entry->second = read(identity(path));
  return entry->second;
}

DocumentPtr Files::read(const fs::path& path) try {
  for (const DocumentPtr& buffer : buffers_ | std::views::values) {
    if (buffer->path().native() == path.native()) return buffer;
  }
  // Reading a pipe or a device might never end.
  if (std::error_code missing; !fs::is_regular_file(path, missing)) return nullptr;
  auto& [stamp, document] = on_disk_[path.native()];
  if (const Stamp now(path); !document || now != stamp) {
    document = std::make_shared<const Document>(path, std::string(Sources().read(path)));
    stamp = now;
  }
  return document;
} catch (const Error&) {
  return nullptr;
}

const std::vector<fs::path>& Files::list(const fs::path& folder, const std::string& extension) {
  const auto [entry, is_new] = listed_.try_emplace({folder.native(), extension});
  if (!is_new) return entry->second;
  std::error_code missing;
  for (const auto& item : fs::directory_iterator(folder, missing)) {
    if (extension.empty() ? item.is_directory(missing) : item.path().extension() == extension)
      entry->second.push_back(item.path());
  }
  std::ranges::sort(entry->second);
  return entry->second;
}

}  // namespace regraft::impl::lsp
