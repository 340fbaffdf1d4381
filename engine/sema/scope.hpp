// The names that one file can see.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "eval/program.hpp"
#include "ir/dialects.hpp"
#include "sema/tag_table.hpp"

namespace regraft::impl {

struct NamedPattern;

struct OptionValue {
  Term value;
  /// It takes words beside its type, so this value does not tell the sort of all.
  bool mixed = false;
};

/// Functions, patterns, fields and options belong to the file that defines them and to the files
/// that use it, and a later definition hides an earlier one. So a new standard function never
/// breaks a user's file. One whose name starts with `_` is private to its file.
struct Scope {
  std::map<std::string, const Function*, std::less<>> functions;
  std::map<std::string, std::shared_ptr<const NamedPattern>, std::less<>> patterns;
  /// With the constants.
  std::map<std::string, OptionValue, std::less<>> options;
  /// Their positions in a list.
  std::map<std::string, std::int64_t, std::less<>> fields;

  void import(const Scope& other) {
    for (const auto& [name, function] : other.functions) functions[name] = function;
    for (const auto& [name, pattern] : other.patterns) patterns[name] = pattern;
    for (const auto& [name, value] : other.options) options[name] = value;
    for (const auto& [name, position] : other.fields) fields[name] = position;
  }
};

/// It is expanded at each use, with the names that it saw where it was defined.
struct NamedPattern {
  ast::Pattern syntax;
  Scope scope;
};

/// What the checker consults.
struct Environment {
  const Scope& scope;
  const Dialects& dialects;
  /// Throws a `Fault` if there is no such operator.
  std::function<const Operator&(Where)> find_operator;
  std::function<void(const Fault&)> warn;
  TagTable& tags;
};

}  // namespace regraft::impl
