#include "lsp/settings.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ir/text.hpp"
#include "lsp/files.hpp"
#include "rewrite/rule_set.hpp"

namespace regraft::impl::lsp {
namespace {

using Json = nlohmann::json;

/// Lua writes an empty table as an object or as a list, whichever was meant.
bool is_unset(const Json& object, const char* key) {
  return !object.contains(key) || object[key].empty();
}

void require(bool holds, const char* key, const char* form) {
  if (!holds) throw Error({.message = concat("the setting '", key, "' takes ", form)});
}

std::map<std::string, std::string> read_table(const Json& given, const char* key, const char* form,
                                              bool (*fits)(const Json&)) {
  std::map<std::string, std::string> table;
  if (is_unset(given, key)) return table;
  require(given[key].is_object() && std::ranges::all_of(given[key], fits), key, form);
  for (const auto& [name, value] : given[key].items())
    table[name] = value.is_string() ? value.get<std::string>() : value.dump();
  return table;
}

}  // namespace

Settings Settings::from(const fs::path& folder) const {
  Settings placed = *this;
  if (!graph.empty()) placed.graph = folder / graph;
  for (std::string& set : placed.sets) {
    if (is_path(set)) set = identity(folder / set);
  }
  return placed;
}

Settings Settings::under(const Settings& others) const {
  Settings merged = others;
  if (merged.graph.empty()) merged.graph = graph;
  if (merged.sets.empty()) merged.sets = sets;
  merged.options.insert(options.begin(), options.end());
  merged.sizes.insert(sizes.begin(), sizes.end());
  return merged;
}

Settings read_settings(const Json& given) {
  const Json& ours = given.contains("regraft") ? given["regraft"] : given;
  Settings settings;
  if (!is_unset(ours, "graph")) {
    require(ours["graph"].is_string(), "graph", "a path");
    settings.graph = ours["graph"].get<std::string>();
  }
  if (!is_unset(ours, "sets")) {
    require(ours["sets"].is_array() && std::ranges::all_of(ours["sets"], &Json::is_string), "sets",
            R"(a list, as in ["zero3", "my.rules"])");
    settings.sets = ours["sets"].get<std::vector<std::string>>();
  }
  settings.options = read_table(ours, "options", R"(an object, as in {"world": 4})",
                                [](const Json& v) { return v.is_primitive() && !v.is_null(); });
  settings.sizes = read_table(
      ours, "sizes", R"(an object of whole numbers, as in {"s0": 512})",
      [](const Json& v) { return v.is_number_unsigned() && v.get<std::int64_t>() >= 0; });
  return settings;
}

}  // namespace regraft::impl::lsp
