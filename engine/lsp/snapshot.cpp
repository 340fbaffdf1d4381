#include "lsp/snapshot.hpp"

#include <algorithm>
#include <fstream>
#include <ranges>
#include <set>

#include "ir/text.hpp"
#include "syntax/graph_reader.hpp"
#include "syntax/tokens.hpp"

namespace regraft::impl::lsp {
namespace {

fs::path standard_folder_of(const fs::path& file, const fs::path& fallback) {
  for (fs::path folder = file.parent_path(); folder.has_relative_path();
       folder = folder.parent_path()) {
    if (std::error_code missing; fs::exists(folder / "dialects" / "core.ops", missing) &&
                                 fs::is_directory(folder / "lib", missing))
      return folder;
  }
  return identity(fallback);
}

/// Follows `use` as the loader does.
class Walk {
 public:
  Walk(Files& files, fs::path standard_folder)
      : files_(files), standard_folder_(std::move(standard_folder)) {}

  void enter(const fs::path& start) {
    for (std::vector pending{start}; !pending.empty();) {
      const fs::path path = std::move(pending.back());
      pending.pop_back();
      const DocumentPtr document = files_.find(path);
      if (document == nullptr) continue;
      by_path[path] = document;
      if (!reached.insert(document.get()).second) continue;
      for (const Where target : names_after("use", *document))
        pending.push_back(resolve_use(target, path, standard_folder_));
    }
  }

  void enter_set(const std::string& set) {
    enter(is_path(set) ? fs::path(set) : resolve_use(set, {}, standard_folder_));
  }

  static std::vector<Where> names_after(Where keyword, const Document& document) {
    std::vector<Where> names;
    for (const Statement& statement : document.outline().statements) {
      if (statement.keyword() == keyword)
        std::ranges::copy(statement.names(), std::back_inserter(names));
    }
    return names;
  }

  /// The names after a keyword in all files so far.
  std::set<Where> names_after(Where keyword) const {
    std::set<Where> names;
    for (const Document* document : reached)
      std::ranges::copy(names_after(keyword, *document), std::inserter(names, names.end()));
    return names;
  }

  bool provides(Where name) const {
    return names_after("provides").contains(name) ||
           std::ranges::any_of(reached, [name](auto* file) { return file->path().stem() == name; });
  }

  std::map<std::string, DocumentPtr> by_path;
  std::set<const Document*> reached;

 private:
  Files& files_;
  fs::path standard_folder_;
};

/// Only the lines before the first graph are read, as the rest may be long.
std::string declaration_in(const fs::path& graph, std::string_view op) try {
  if (std::error_code missing; !fs::is_regular_file(graph, missing)) return {};
  std::ifstream stream(graph, std::ios::binary);
  std::string header;
  for (std::string line; std::getline(stream, line) && !trimmed(line).starts_with("graph ");)
    header += line + '\n';
  Sources sources;
  return find_declaration(sources, sources.add(graph, std::move(header)), op);
} catch (const Error&) {  // the lenses tell what is wrong with the graph
  return {};
}

}  // namespace

fs::path resolve_use(Where target, const fs::path& user, const fs::path& standard_folder) try {
  if (target.starts_with('"')) return user.parent_path() / read_string(target);
  std::string name(target);
  std::ranges::replace(name, '.', '/');
  return standard_folder / (name + ".rules");
} catch (const Fault&) {
  return {};
}

Snapshot take_snapshot(Files& files, const DocumentPtr& document, const fs::path& standard_folder,
                       const Settings& settings) {
  Snapshot taken{document, standard_folder_of(document->path(), standard_folder), settings};
  const fs::path& folder = taken.standard_folder;
  taken.graph = Stamp(settings.graph);

  Walk used(files, folder);
  used.reached.insert(document.get());
  for (const Where target : Walk::names_after("use", *document)) {
    used.enter(resolve_use(target, document->path(), folder));
    for (const Document* file : used.reached) taken.entrances.try_emplace(file, target);
  }

  Walk all(files, folder);
  for (const fs::path& dialect : files.list(folder / "dialects", ".ops")) all.enter(dialect);
  taken.dialects = all.by_path;
  for (const std::string& set : settings.sets) all.enter_set(set);
  for (const Where name : used.names_after("requires")) {
    if (!all.provides(name) && !used.provides(name) && files.find(resolve_use(name, {}, folder)))
      all.enter_set(taken.settings.sets.emplace_back(name));
  }
  if (!document->is_graph() && !all.reached.contains(document.get()))
    all.enter_set(taken.settings.sets.emplace_back(document->path()));

  const std::set<Where> declared = all.names_after("option");
  for (const std::string& name : settings.options | std::views::keys) {
    if (!declared.contains(name))
      taken.settings.options.erase(taken.unknown_options.emplace_back(name));
  }
  taken.loaded = std::move(all.by_path);
  return taken;
}

LoadRequest Snapshot::request() const {
  LoadRequest request{standard_folder, settings.sets, settings.options};
  for (const auto& [path, file] : loaded) {
    if (file->is_open()) request.texts[path] = file->text();
  }
  if (settings.graph.extension() == ".graph") {
    request.declare_operator = [graph = settings.graph](std::string_view op) {
      return declaration_in(graph, op);
    };
  }
  return request;
}

const Document* Snapshot::find(const std::string& name) const {
  if (name.empty()) return nullptr;
  const fs::path path = identity(name);
  if (path == document->path()) return document.get();
  for (const DocumentPtr& file : loaded | std::views::values) {
    if (file->path() == path) return file.get();
  }
  return nullptr;
}

}  // namespace regraft::impl::lsp
