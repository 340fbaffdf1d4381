#include "sema/builtin_table.hpp"

#include <algorithm>
#include <array>

#include "planning/builtins_usage.hpp"

namespace regraft::impl {
namespace {

auto families() {
  return std::array{arithmetic_builtins(), list_builtins(), type_builtins(), graph_builtins(),
                    usage_builtins()};
}

}  // namespace

const Builtin* find_builtin(std::string_view name, std::size_t arity) {
  const Builtin* found = nullptr;
  for (const auto family : families()) {
    for (const Builtin& builtin : family) {
      if (builtin.name == name && (found == nullptr || builtin.arity() == arity)) found = &builtin;
    }
  }
  return found;
}

std::vector<std::string> builtin_names() {
  std::vector<std::string> names;
  for (const auto family : families()) {
    for (const Builtin& builtin : family) names.emplace_back(builtin.name);
  }
  return names;
}

bool inspects_graph(const Builtin& builtin) {
  const auto same = [&builtin](const Builtin& other) { return &other == &builtin; };
  return std::ranges::any_of(graph_builtins(), same) ||
         std::ranges::any_of(usage_builtins(), same) || builtin.name.ends_with("strides") ||
         builtin.name == "contiguous" || builtin.name == "text";
}

}  // namespace regraft::impl
