#include "sema/tag_table.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "ir/text.hpp"
#include "syntax/tokens.hpp"

namespace regraft::impl {
namespace {

using NamedSort = std::pair<std::string_view, Sort>;
constexpr auto kTypes = std::to_array<NamedSort>({{"bool", sort::kTruth},
                                                  {"number", sort::kNumber},
                                                  {"str", sort::kText},
                                                  {"list", sort::kList},
                                                  {"type", sort::kWord},
                                                  {"any", sort::kAny}});

Sort sort_named(Where type) {
  const auto* found = std::ranges::find(kTypes, type, &NamedSort::first);
  if (found != kTypes.end()) return found->second;
  throw Fault(
      type, concat("unknown type of tag '", type, "'"),
      concat("the types are ", join(kTypes, ", ", &NamedSort::first), ", and words in quotes"));
}

/// A host may read any tag, so this is stricter than a hint need be.
bool could_be_slip(std::string_view name, std::string_view meant) {
  return name.size() > 4 && name.front() == meant.front() && name.size() <= meant.size() + 1 &&
         meant.size() <= name.size() + 1;
}

}  // namespace

void TagTable::declare(const ast::TagDeclaration& syntax) {
  Type type;
  for (const Where alternative : syntax.alternatives) {
    if (alternative.starts_with('"')) {
      type.words.push_back(read_string(alternative));
    } else {
      type.sort = sort_named(alternative);
    }
  }
  if (declared_.try_emplace(std::string(syntax.name), type).first->second != type)
    throw Fault(syntax.name, concat("the tag '", syntax.name, "' already has another type"));
}

std::optional<Fault> TagTable::misfit(const std::string& name, const Code& value) const {
  const auto found = declared_.find(name);
  if (found == declared_.end()) return std::nullopt;
  if (value.form == Code::Form::conditional) {
    const auto first = misfit(name, value.operands[0]);
    return first ? first : misfit(name, value.operands[2]);
  }
  const auto& [holds, words] = found->second;
  if ((value.sort & (holds | sort::kNone)) == 0) {
    return Fault(value.where, concat("the tag '", name, "' holds ", describe(holds),
                                     ", but this is ", describe(value.sort)));
  }
  const auto* word = value.form == Code::Form::constant ? value.value.get<std::string>() : nullptr;
  if (word == nullptr || words.empty() || std::ranges::count(words, *word) > 0) return std::nullopt;
  return Fault(value.where, concat("the tag '", name, "' is never ", to_string(value.value)),
               concat("it is one of ", join(words)));
}

std::vector<Fault> TagTable::misspellings() const {
  std::set<std::string> known;
  std::ranges::copy(set_ | std::views::keys, std::inserter(known, known.end()));
  std::ranges::copy(declared_ | std::views::keys, std::inserter(known, known.end()));
  const std::vector<std::string> names(known.begin(), known.end());
  std::vector<Fault> faults;
  for (const auto& [name, where] : reads_) {
    if (known.contains(name)) continue;
    const std::string hint = suggest(name, names);
    faults.emplace_back(
        where, concat("the tag '", printable(name), "' is read, but never declared or set"),
        hint.empty() ? "if the graphs come with it, declare it, as in 'tag NAME: bool'" : hint);
  }
  for (const auto& [name, where] : reads_) known.erase(name);
  for (const auto& [name, where] : set_) {
    if (!known.contains(name) || declared_.contains(name)) continue;
    std::vector<std::string> alike;
    std::ranges::copy_if(declared_ | std::views::keys, std::back_inserter(alike),
                         [&](const std::string& other) { return could_be_slip(name, other); });
    if (const std::string hint = suggest(name, alike); !hint.empty()) {
      faults.emplace_back(
          where, concat("the tag '", printable(name), "' is set, but never declared or read"),
          hint);
    }
  }
  return faults;
}

}  // namespace regraft::impl
