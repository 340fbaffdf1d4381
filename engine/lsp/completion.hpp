// What could stand at the cursor.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lsp/cursor.hpp"
#include "lsp/manual.hpp"
#include "lsp/snapshot.hpp"

namespace regraft::impl::lsp {

struct Candidate {
  /// The protocol's numbers.
  enum class Kind : std::uint8_t {
    op = 2,
    function = 3,
    pattern = 4,
    field = 5,
    variable = 6,
    set = 9,
    argument = 10,
    keyword = 14,
    file = 17,
    folder = 19,
    word = 20,
    constant = 21
  };

  std::string label;
  Kind kind;
  std::string detail = {};
  std::optional<Help> help = {};
};

struct Completion {
  /// The text that a candidate replaces.
  Where typed;
  /// Some hundreds at most, the likeliest first. Typing on may bring others.
  std::vector<Candidate> candidates = {};
};

Completion complete(const Cursor& cursor, Files& files, const Snapshot& snapshot);

}  // namespace regraft::impl::lsp
