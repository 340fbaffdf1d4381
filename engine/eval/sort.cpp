#include "eval/sort.hpp"

#include <array>
#include <string_view>
#include <vector>

#include "ir/text.hpp"

namespace regraft::impl {

using namespace sort;

Sort sort_of(const Term& constant) {
  if (constant.is<bool>()) return kTruth;
  if (constant.is<std::int64_t>() || constant.is<double>() || constant.is<Size>()) return kNumber;
  if (constant.is<std::string>()) return kText;
  if (constant.is<List>()) return kList;
  if (constant.is<None>()) return kNone;
  return constant.is<Unknown>() ? kAny : kWord;
}

Sort sort_of(const Kind& kind) {
  const std::string& name = kind.base.name;
  const Sort absent = kind.optional ? kNone : 0;
  if (kind.list) return kList | absent;
  if (name == "Any") return kAny;
  if (name == "str") return kText | absent;
  if (name == "bool") return kTruth | kNode | absent;
  if (name == "Tensor" || name == "Scalar") return kNumeric | kTruth | absent;
  if (name == "int" || name == "float" || is_dimension(kind)) return kNumeric | absent;
  return kWord | kNode | absent;
}

std::string describe(Sort possibilities) {
  constexpr std::array<std::string_view, 7> kNames{
      "true or false", "a number", "a string", "a list", "a value", "a type or a literal", "none"};
  std::vector<std::string_view> names;
  for (std::size_t bit = 0; bit < kNames.size(); ++bit) {
    if ((possibilities & (1U << bit)) != 0) names.push_back(kNames.at(bit));
  }
  return join(names, " or ");
}

}  // namespace regraft::impl
