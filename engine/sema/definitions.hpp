// Checks whole definitions. Each function throws a `Fault` at the first mistake.
#pragma once

#include <optional>
#include <string>

#include "sema/scope.hpp"

namespace regraft::impl {

Rule check_rule(const ast::Rule& syntax, Stage stage, const Environment& environment);

Function check_function(const ast::Function& syntax, const Environment& environment);

Term check_constant(const ast::Function& syntax, const Environment& environment);

void check_pattern(const NamedPattern& pattern, const Environment& environment);

/// Adds the parts that `syntax` has to `rule`.
void check_type_rule(const ast::TypeRule& syntax, const Operator& op,
                     const Environment& environment, TypeRule& rule);

/// The option's value: `given` read by the option's type, else its default.
Term check_option(const ast::Option& syntax, const std::optional<std::string>& given,
                  const Environment& environment);

}  // namespace regraft::impl
