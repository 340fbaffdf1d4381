// The server's answers about one file, in the protocol's JSON.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "lsp/problems.hpp"
#include "lsp/trial.hpp"

namespace regraft::impl::lsp {

using Json = nlohmann::json;

/// What the editor has said that it understands.
struct Abilities {
  Abilities() = default;
  explicit Abilities(const Json& capabilities);

  bool markdown_in_hovers = false, markdown_in_completions = false;
  bool gives_configuration = false, refreshes_lenses = false;
};

/// The result of `initialize`.
Json capabilities();

Json diagnostics(const Document& document, std::span<const Problem> problems);
Json code_lenses(const Document& document, const Trial& trial);

struct Request {
  Files& files;
  const Snapshot& snapshot;
  const Json& parameters;
  const Abilities& abilities;
  /// Null until the rules have been tried.
  const Trial* trial;
};

/// Null for a method that is not answered at once from the file's text.
using Answer = Json (*)(const Request&);
Answer find_answer(std::string_view method);

}  // namespace regraft::impl::lsp
