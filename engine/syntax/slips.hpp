// What the author probably meant where a grammar has stopped.
#pragma once

#include <string_view>

#include "syntax/diagnostic.hpp"

namespace regraft::impl {

/// A grammar has matched `text` up to `position`, and wants `what` there. The fault lies where the
/// mistake is, which may be earlier, and has a hint if it is a common one.
Fault diagnose_slip(std::string_view what, Where text, const char* position);

}  // namespace regraft::impl
