// The names that one file can see.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "ir/dialects.hpp"
#include "rewrite/program.hpp"

namespace regraft {

/// Functions and options belong to the file that defines them and to the files that use it, and a
/// later definition hides an earlier one. So a new standard function never breaks a user's file.
/// A function whose name starts with `_` is private to its file.
struct Scope {
  std::map<std::string, const Function*, std::less<>> functions;
  std::map<std::string, Term, std::less<>> options;

  void import(const Scope& other) {
    for (const auto& [name, function] : other.functions) functions[name] = function;
    for (const auto& [name, value] : other.options) options[name] = value;
  }
};

/// What the checker consults.
struct Environment {
  const Scope& scope;
  const Dialects& dialects;
  /// Throws a `Fault` if there is no such operator.
  std::function<const Operator&(Where)> find_operator;
};

}  // namespace regraft
