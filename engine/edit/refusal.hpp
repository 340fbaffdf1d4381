// How a firing that would break the graph is called off.
#pragma once

#include <stdexcept>

#include "ir/text.hpp"

namespace regraft::impl {

/// Not an error: the firing is undone, and rewriting goes on. `what()` gives the reason.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Refusal(concat(parts...));
}

}  // namespace regraft::impl
