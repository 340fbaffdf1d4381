// Highlighting, for editors that take no TextMate grammar.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>
#include <vector>

#include "lsp/document.hpp"

namespace regraft::impl::lsp {

/// The protocol's names for kinds of token.
inline constexpr auto kColours =
    std::to_array<std::string_view>({"comment", "keyword", "string", "number", "function"});

/// The protocol's five numbers for each token that has a colour.
std::vector<std::size_t> colours_of(const Document& document);

}  // namespace regraft::impl::lsp
