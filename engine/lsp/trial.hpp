// Tries a file's rules on the chosen graph: how often each fires, and if it does not, why.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "lsp/snapshot.hpp"
#include "rewrite/rewrite.hpp"

namespace regraft::impl::lsp {

/// A graph that is ready to be rewritten.
struct Subject {
  Module module;
  RewriteSettings settings;
};

/// Reads the chosen graph with the rules' dialects, or throws an `Error`. Only one thread calls it.
using GraphReader = std::function<Subject(const Settings&, const RuleSet&)>;

struct Finding {
  /// One line.
  std::string title;
  /// What `regraft explain` would print.
  std::string detail;
};

struct Trial {
  /// By the rules' names.
  std::map<std::string, Finding, std::less<>> findings = {};
  /// For the other rules: why there was no rewriting, or no end to it.
  Finding otherwise = {};

  const Finding& of(const Statement& rule) const;
};

/// Absent if it was cancelled.
std::optional<Trial> try_rules(const Snapshot& snapshot, const GraphReader& read_graph,
                               const std::atomic<bool>& cancelled);

}  // namespace regraft::impl::lsp
