// All that loading one open file depends on. Equal snapshots give equal answers, so work is
// repeated only for a file whose snapshot has changed.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lsp/files.hpp"
#include "lsp/settings.hpp"
#include "rewrite/rule_set.hpp"

namespace regraft::impl::lsp {

struct Snapshot {
  DocumentPtr document;
  fs::path standard_folder;
  /// The sets are the chosen ones, those that the file requires, and then the file, unless these
  /// bring it in. The options are the chosen ones that some loaded file declares.
  Settings settings;
  std::vector<std::string> unknown_options;
  /// Each file that is loaded, by each path that the loader takes to it.
  std::map<std::string, DocumentPtr> loaded;
  /// Those of them that are standard dialects.
  std::map<std::string, DocumentPtr> dialects;
  /// For the files that the document uses, however indirectly, the target of its own `use`.
  std::map<const Document*, Where> entrances;
  Stamp graph;

  /// It holds the editor's buffers, and asks the chosen graph for undeclared operators.
  LoadRequest request() const;
  /// The file that the loader means by a diagnostic's `file`, or null.
  const Document* find(const std::string& name) const;

  friend bool operator==(const Snapshot&, const Snapshot&) = default;
};

/// A file that lies in another copy of the standard folder is loaded with that copy.
Snapshot take_snapshot(Files& files, const DocumentPtr& document, const fs::path& standard_folder,
                       const Settings& settings);

/// The file that `use TARGET` means in the file `user`. Empty for a broken string.
fs::path resolve_use(Where target, const fs::path& user, const fs::path& standard_folder);

}  // namespace regraft::impl::lsp
