// Where the variables of a statement are bound.
#pragma once

#include <optional>
#include <vector>

#include "lsp/symbols.hpp"

namespace regraft::impl::lsp {

/// The first place of each name in the statement that may be a variable.
std::vector<Where> variables_of(const Statement& statement, const Symbols& symbols);

/// What binds the variable that stands at `name`. In a statement that does not parse, that is taken
/// to be its first place.
std::optional<Where> find_binding(Where name, const Statement& statement, const Symbols& symbols);

}  // namespace regraft::impl::lsp
