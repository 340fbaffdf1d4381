// Graphs and rules from strings, for the C++ tests.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "rewrite/rewrite.hpp"

namespace regraft::impl::testing {

using Options = std::map<std::string, std::string>;

std::filesystem::path standard_folder();
std::vector<std::filesystem::path> files_below(const std::filesystem::path& folder,
                                               std::string_view extension);

/// The text of a file whose one graph has these lines.
std::string graph_file(std::string_view body, std::string_view declarations = "");

/// Writes the named texts to one folder, and loads the first `given` of them.
std::shared_ptr<const RuleSet> load_files(
    const std::vector<std::pair<std::string, std::string>>& files, std::size_t given = 1,
    const Options& options = {});
/// Loads the text as my.rules.
std::shared_ptr<const RuleSet> load(const std::string& rules, const Options& options = {});

/// Reads the text as in.graph, with the standard dialects unless `rules` is given.
Module read(const std::string& text, const RuleSet* rules = nullptr);

struct Outcome {
  std::string text;
  /// The operators of its calls, in order and without "aten.".
  std::string operators;
  Report report;
  /// The reasons for all refusals that were noted.
  std::string refusal;
};

/// Rewrites a graph file, and checks that the result reads back.
Outcome rewritten(const std::string& rules, const std::string& graph, const Options& options = {});

/// The rendering of the `Error` that the action throws, or nothing.
std::string error_of(const std::function<void()>& action);

}  // namespace regraft::impl::testing
