// Mistakes in a text, before they are diagnostics.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "regraft/diagnostic.hpp"

namespace regraft::impl {

/// A piece of a source file's text. Its address is its location.
using Where = std::string_view;

/// Bad input whose file is not known where it is thrown. `Sources` makes it a diagnostic.
struct Fault : std::runtime_error {
  Fault(Where place, const std::string& message, std::string advice = {})
      : std::runtime_error(message), where(place), hint(std::move(advice)) {}
  Where where;
  std::string hint;
};

}  // namespace regraft::impl
