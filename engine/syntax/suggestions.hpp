// Hints for a name that no dialect declares. Each is empty if nothing comes to mind.
#pragma once

#include <string>
#include <string_view>

#include "ir/dialects.hpp"

namespace regraft::impl {

/// For a name with a dot: the right overload, the same name in another dialect, or a near one.
std::string suggest_operator(const Dialects& dialects, std::string_view name);

/// For a name without its dialect, as `mm`.
std::string suggest_dialect(const Dialects& dialects, std::string_view name);

/// For a word that is spelt out as other libraries do, as `float32`.
std::string suggest_abbreviation(const Dialects& dialects, std::string_view name);

}  // namespace regraft::impl
