#include "ir/tags.hpp"

#include <algorithm>

namespace regraft::impl {

bool Tags::can_hold(const Term& value) {
  if (const auto* items = value.get<List>()) return std::ranges::all_of(*items, can_hold);
  if (const auto* word = value.get<Word>()) return std::ranges::all_of(word->parameters, can_hold);
  return !value.is<ValueId>() && !value.is<NodeId>() && !value.is<UseId>() && !value.is<Size>();
}

std::span<const Term> Tags::entries() const {
  const auto* items = entries_.get<List>();
  return items != nullptr ? std::span(*items) : std::span<const Term>();
}

Term Tags::get(std::string_view name) const {
  const auto all = entries();
  const auto found = std::ranges::find(all, name, &Tags::name);
  return found == all.end() ? Term() : value(*found);
}

Tags Tags::with(const std::string& name, const Term& value) const {
  List items(entries().begin(), entries().end());
  std::erase_if(items, [&name](const Term& entry) { return Tags::name(entry) == name; });
  if (!value.is<None>()) {
    items.insert(std::ranges::lower_bound(items, name, {}, &Tags::name), Word{name, {value}});
  }
  return items.empty() ? Tags() : Tags(std::move(items));
}

}  // namespace regraft::impl
