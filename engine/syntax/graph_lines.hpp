// The lines of a graph file, parsed one at a time so that no syntax tree outlives its line.
#pragma once

#include <cstdint>
#include <functional>
#include <variant>
#include <vector>

#include "ir/operator.hpp"
#include "syntax/declaration.hpp"

namespace regraft::impl {

/// An argument, a type or a tag.
struct Item {
  Where where;
  Where label;
  Term term;
};

struct VersionLine {
  Where number;
};

struct HeaderLine {
  Where name;
  std::vector<Item> properties;
};

struct ClosingLine {};

struct NodeLine {
  Role role = Role::call;
  Where op;
  std::vector<Where> results;
  std::vector<Item> arguments, types, tags;
};

/// `monostate` stands for a line that holds only space or a comment.
using OuterLine =
    std::variant<std::monostate, VersionLine, HeaderLine, OperatorSyntax, WordsSyntax>;
using BodyLine = std::variant<std::monostate, NodeLine, ClosingLine>;

/// These throw a `Fault`.
OuterLine parse_outer_line(Where line);
BodyLine parse_body_line(Where line, std::function<ValueId(Where)> resolve);
Term parse_type(Where text);
/// A term that holds no value.
Term parse_term(Where text);

/// Whether a file can spell this as the name of a graph or a tag, or as that of a value.
bool is_name(std::string_view text);
bool is_value_name(std::string_view text);

}  // namespace regraft::impl
