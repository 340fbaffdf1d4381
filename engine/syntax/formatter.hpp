// Gives rule and dialect files their standard spacing and indentation.
#pragma once

#include <string>

#include "syntax/diagnostic.hpp"

namespace regraft::impl {

/// Changes only white space. Line breaks within a statement are the author's, and stay. Throws a
/// `Fault` for a syntax error.
std::string format_rules(Where text);

}  // namespace regraft::impl
