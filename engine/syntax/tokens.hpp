// What the grammars do with a token once they have matched it.
#pragma once

#include <string>
#include <string_view>

#include "ir/term.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl {

/// How deep lists, types, patterns and expressions may nest.
inline constexpr int kDeepestNesting = 200;

/// An integer or a float. An integer may end in a unit of bytes, such as `KiB` or `GB`.
Term read_number(Where token);

/// An option's number of bytes, as people type it: `60gb`, `60G`, `60Gi` or `6e10`. Only a unit
/// with an `i` is a power of 1024. Elsewhere `m` and `Gb` could mean something else.
Term read_size(std::string_view text);

/// The text between the quotes, with its escapes resolved.
std::string read_string(Where token);

/// "expected WHAT, found …", for a grammar that has matched `text` up to `position`.
Fault expected(std::string_view what, Where text, const char* position);

Fault too_deep(Where where);

}  // namespace regraft::impl
