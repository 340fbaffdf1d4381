// What the name at the cursor means: its definition and its help.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lsp/cursor.hpp"
#include "lsp/manual.hpp"
#include "lsp/symbols.hpp"

namespace regraft::impl::lsp {

struct Meaning {
  /// The part of the cursor's word that is meant.
  Where name;
  std::optional<Help> help;
  /// It has no document for what is built in.
  Location definition = {};
};

Meaning look_up(const Cursor& cursor, Files& files, const Snapshot& snapshot);

/// The statement that defines it, under its comment.
Help help_for(const Symbol& symbol);
/// The comment at the top of a file.
Help help_for(const Document& file);

struct Signature {
  std::string label;
  /// Parts of the label.
  std::vector<std::string> parameters;
  std::size_t active = 0;
};

/// Of the call that the cursor is in: one for each form that has an argument there.
std::vector<Signature> signatures_at(const Cursor& cursor, const Symbols& symbols);

/// The operator whose arguments the statement's clauses see, or nothing.
Where described_operator(const Statement& statement);

}  // namespace regraft::impl::lsp
