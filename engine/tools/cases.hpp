// Reads `.cases` files: golden-file tests of rule sets. docs/testing.md describes the format.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "syntax/diagnostic.hpp"

namespace regraft::impl {

/// What follows a `---` line. Everything points into the file's text.
struct Section {
  enum class Kind : std::uint8_t { missing, input, expected, unchanged, error };
  Kind kind = Kind::missing;
  /// The `---` line.
  Where heading;
  /// The file that holds the content, relative to this one. Empty if it stands in `block`.
  Where file;
  /// Whole lines, without the comments and blank lines that follow them.
  Where block;
};

struct Case {
  Where name;
  std::vector<Where> sets;
  std::map<std::string, std::string> options;
  std::vector<Where> fires, never;
  Section input, expectation;
  /// The empty text at the case's end, where a missing expectation would go.
  Where end;
};

/// Throws a `Fault`.
std::vector<Case> read_cases(Where text);

}  // namespace regraft::impl
