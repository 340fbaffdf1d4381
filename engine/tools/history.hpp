// Which firing did what to each node of a module.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "edit/record.hpp"

namespace regraft::impl {

class History {
 public:
  struct Event {
    Record::Edit edit;
    /// The index of its record.
    std::size_t firing;
  };

  void add(const Record& record);

  const std::vector<Record>& records() const { return records_; }
  const Rule& rule(const Event& event) const { return *records_[event.firing].rule; }
  /// The rules that have fired, in the order of their first firings.
  const std::vector<const Rule*>& rules() const { return rules_; }
  std::size_t rule_number(const Event& event) const { return numbers_.at(&rule(event)); }
  /// Oldest first.
  std::span<const Event> of(Place place) const;

  /// The node whose `source` and `module` say what part of the model this one stands for: the
  /// node itself or, for one that a rule made, the nearest that was matched or is connected. May be
  /// absent.
  NodeId origin(Place place) const;

 private:
  std::vector<Record> records_;
  std::vector<const Rule*> rules_;
  std::map<const Rule*, std::size_t> numbers_;
  std::map<Place, std::vector<Event>> events_;
};

/// "made", "changed", "moved" or "erased".
std::string_view to_string(Record::Edit edit);

/// The text of a node's tag, such as `source` or `module`, or nothing.
std::string tag_text(Place place, std::string_view name);

}  // namespace regraft::impl
