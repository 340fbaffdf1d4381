// What one firing did, for those who watch a rewrite.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "edit/journal.hpp"
#include "eval/program.hpp"

namespace regraft::impl {

/// A node of one of a module's graphs.
struct Place {
  const Graph* graph = nullptr;
  NodeId node;
  friend auto operator<=>(const Place&, const Place&) = default;
};

struct Record {
  enum class Edit : std::uint8_t { made, changed, moved, erased };
  struct Change {
    Edit edit;
    Place place;
  };

  const Rule* rule;
  Place root;
  /// How messages named the root before the firing.
  std::string root_name;
  /// The nodes that the patterns matched, the root first.
  std::vector<NodeId> matched = {};
  std::vector<Change> changes = {};
};

/// The record of the firing that has just been committed.
Record make_record(const Rule& rule, Place root, const Journal& journal);

}  // namespace regraft::impl
