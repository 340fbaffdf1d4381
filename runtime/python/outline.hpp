// What `regraft verify` needs to know of a rule, as the classes of regraft._verify.outline.
#pragma once

#include <pybind11/pybind11.h>

#include "rewrite/rule_set.hpp"

namespace regraft::impl::python {

pybind11::object outline(const RuleSet& rules, std::size_t index);

}  // namespace regraft::impl::python
