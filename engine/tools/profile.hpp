// The reader of profile files.
#pragma once

#include "planning/conditions.hpp"
#include "syntax/source.hpp"

namespace regraft::impl {

/// `text` is one of the sources. Throws an `Error` that names its file.
Profile read_profile(const Sources& sources, Where text);

}  // namespace regraft::impl
