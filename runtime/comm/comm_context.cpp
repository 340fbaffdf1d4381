#include "comm/comm_context.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "ir/text.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

constexpr auto kAxes =
    std::to_array<std::string_view>({"dp_replicate", "dp_shard", "ep", "sp", "tp", "pp"});

}  // namespace

std::vector<std::string> spanned_axes(std::vector<std::string> axes, const std::string& group) {
  if (group == "all") return axes;
  if (group == "shard" || group == "model") return {axes.back()};
  if (group == "replicate" || group == "data") return {axes.begin(), axes.end() - 1};
  std::set<std::string> named;
  for (const auto& name : std::views::split(group, ',')) named.emplace(name.begin(), name.end());
  const auto is_axis = [](const std::string& name) { return std::ranges::count(kAxes, name) > 0; };
  if (!named.empty() && !(is_axis(axes.back()) && std::ranges::all_of(named, is_axis)))
    throw Error({.message = concat("these ranks have no group \"", printable(group), "\"")});
  std::erase_if(axes, [&named](const std::string& axis) { return !named.contains(axis); });
  return axes;
}

Transport& CommContext::group(const std::string& name) const {
  static const std::shared_ptr<Transport> alone = local_transport();
  const std::vector<std::string> spanned = spanned_axes(axes, name);
  if (spanned.empty()) return *alone;
  const auto found = groups.find(spanned == axes ? "all" : join(spanned, ","));
  TORCH_CHECK(found != groups.end(), "these ranks have no group \"", name, "\"");
  return *found->second;
}

Transport& CommContext::group(const std::string& name, std::int64_t size) const {
  Transport& found = group(name);
  TORCH_CHECK(size == found.size(), "the graph was planned for ", size, " ranks, but runs on ",
              found.size());
  return found;
}

}  // namespace regraft::impl::runtime
