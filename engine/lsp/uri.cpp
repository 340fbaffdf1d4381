#include "lsp/uri.hpp"

#include <cctype>
#include <charconv>

namespace regraft::impl::lsp {

std::string to_uri(const std::filesystem::path& path) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string uri = "file://";
  for (const char byte : path.native()) {
    const auto code = static_cast<unsigned char>(byte);
    if (std::isalnum(code) != 0 || std::string_view("/-._~").find(byte) != std::string_view::npos) {
      uri += byte;
    } else {
      uri += {'%', kDigits[code / 16], kDigits[code % 16]};
    }
  }
  return uri;
}

std::optional<std::filesystem::path> to_path(std::string_view uri) {
  const auto drop = [&uri](std::string_view prefix) {
    const bool present = uri.starts_with(prefix);
    if (present) uri.remove_prefix(prefix.size());
    return present;
  };
  if (!drop("file://localhost") && !drop("file://") && !drop("file:")) return std::nullopt;
  std::string path;
  while (!uri.empty()) {
    unsigned char code = 0;
    const bool escaped = uri[0] == '%' && uri.size() > 2 &&
                         std::from_chars(&uri[1], uri.data() + 3, code, 16).ptr == uri.data() + 3;
    path += escaped ? static_cast<char>(code) : uri[0];
    uri.remove_prefix(escaped ? 3 : 1);
  }
  if (!path.starts_with('/') || path.find('\0') != std::string::npos) return std::nullopt;
  return path;
}

}  // namespace regraft::impl::lsp
