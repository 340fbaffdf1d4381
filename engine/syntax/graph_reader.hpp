// Reads graph files.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ir/module.hpp"
#include "syntax/source.hpp"

namespace regraft::impl {

/// The version of the format that is written, and the only one that is read.
inline constexpr std::string_view kGraphFormat = "1";

/// Reads and verifies `text`, which `sources` holds. Throws an `Error`.
Module read_module(const Sources& sources, std::string_view text,
                   std::shared_ptr<const Dialects> dialects);

/// Dialect text that declares the operator as the graph file does before its first graph, or
/// nothing if it does not. Throws an `Error`.
std::string find_declaration(const Sources& sources, std::string_view text, std::string_view op);

}  // namespace regraft::impl
