// Between paths and `file:` URIs.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace regraft::impl::lsp {

std::string to_uri(const std::filesystem::path& path);

/// Absent for what is no file of this machine, such as a buffer that has never been saved.
std::optional<std::filesystem::path> to_path(std::string_view uri);

}  // namespace regraft::impl::lsp
