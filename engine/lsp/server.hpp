// A language server for rule, dialect and graph files.
#pragma once

#include <filesystem>
#include <string>

#include "lsp/settings.hpp"
#include "lsp/trial.hpp"

namespace regraft::impl::lsp {

struct Host {
  /// File descriptors.
  int input, output;
  std::string version;
  std::filesystem::path standard_folder;
  /// The editor's own settings go before these.
  Settings settings;
  GraphReader read_graph;
};

/// Serves one editor, and then ends the process, as a thread may be deep in reading a graph. The
/// status is 0 if the editor asked to shut down, and else 1.
[[noreturn]] void serve(const Host& host);

}  // namespace regraft::impl::lsp
