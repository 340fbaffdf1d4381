#include "tools/history.hpp"

#include <algorithm>
#include <array>

namespace regraft::impl {

void History::add(const Record& record) {
  for (const auto& [edit, place] : record.changes) {
    std::vector<Event>& events = events_[place];
    const bool told = !events.empty() && events.back().firing == records_.size();
    // Of one firing's edits to a node, the last is the strongest.
    (told ? events.back() : events.emplace_back()) = Event{edit, records_.size()};
  }
  records_.push_back(record);
  if (numbers_.try_emplace(record.rule, rules_.size()).second) rules_.push_back(record.rule);
}

std::span<const History::Event> History::of(Place place) const {
  const auto found = events_.find(place);
  return found == events_.end() ? std::span<const Event>() : found->second;
}

NodeId History::origin(Place place) const {
  constexpr std::size_t kMostVisited = 64;
  const Graph& graph = *place.graph;
  std::vector<NodeId> queue{place.node};
  const auto reach = [&queue](NodeId node) {
    if (queue.size() < kMostVisited && std::ranges::count(queue, node) == 0) queue.push_back(node);
  };
  for (std::size_t next = 0; next < queue.size();) {  // the queue grows meanwhile
    const NodeId node = queue[next++];
    if (!tag_text({&graph, node}, "source").empty() || !tag_text({&graph, node}, "module").empty())
      return node;
    const auto events = of({&graph, node});
    if (events.empty() || events.front().edit != Record::Edit::made) continue;
    for (const ValueId result : graph.results(node)) {
      for (const UseId use : graph.uses(result) | std::views::take(kMostVisited))
        reach(graph.user(use));
    }
    std::ranges::for_each(records_[events.front().firing].matched, reach);
    for (const UseId use : graph.operands(node)) reach(graph.definition(graph.value(use)));
  }
  return {};
}

std::string_view to_string(Record::Edit edit) {
  constexpr std::array kWords{"made", "changed", "moved", "erased"};
  return kWords.at(static_cast<std::size_t>(edit));
}

std::string tag_text(Place place, std::string_view name) {
  const Term value = place.graph->tags(place.node).get(name);
  return value.is<std::string>() ? value.as<std::string>() : "";
}

}  // namespace regraft::impl
