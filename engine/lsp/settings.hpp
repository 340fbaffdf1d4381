// What the user chooses: the graph that rules are tried on, and what is loaded beside a file.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace regraft::impl::lsp {

struct Settings {
  std::filesystem::path graph;
  /// Names of standard sets, or paths.
  std::vector<std::string> sets;
  std::map<std::string, std::string> options;
  /// The numbers of symbolic sizes.
  std::map<std::string, std::string> sizes;

  /// With its relative paths taken from that folder.
  Settings from(const std::filesystem::path& folder) const;
  /// With whatever the others choose in the place of its own choice.
  Settings under(const Settings& others) const;

  friend bool operator==(const Settings&, const Settings&) = default;
};

/// Reads an object of settings, which may stand under the key "regraft". Throws an `Error`.
Settings read_settings(const nlohmann::json& given);

}  // namespace regraft::impl::lsp
