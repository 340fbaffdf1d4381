#include "syntax/suggestions.hpp"

#include <ranges>
#include <vector>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

using View = std::string_view;

constexpr std::size_t kMostNamed = 6;

/// Whether the name is `stem`, or one of its overloads.
bool has_stem(View name, View stem) { return concat(name, ".").starts_with(concat(stem, ".")); }

View digits_of(View word) { return word.substr(word.find_last_not_of("0123456789") + 1); }

}  // namespace

std::string suggest_operator(const Dialects& dialects, View name) {
  const std::vector<std::string> all = dialects.operator_names();
  const View plain = name.ends_with(".default") ? name.substr(0, name.rfind('.')) : name;
  for (View tail = plain; tail.find('.') != View::npos; tail.remove_prefix(tail.find('.') + 1)) {
    if (dialects.find_operator(tail) != nullptr) return concat("write just ", tail);
    const View stem = tail.substr(0, tail.find('.', tail.find('.') + 1));
    std::vector<std::string> overloads = all;
    std::erase_if(overloads, [stem](const std::string& op) { return !has_stem(op, stem); });
    if (overloads.size() == 1) return "write " + overloads[0];
    if (!overloads.empty()) return "its overloads are " + join(overloads);
  }
  const std::string declaration =
      concat("declare it, as in: op ", name, "(Tensor x) -> Tensor is pure");
  const std::string elsewhere = suggest_dialect(dialects, plain.substr(plain.rfind('.') + 1));
  if (!elsewhere.empty()) return concat(elsewhere, " If not, ", declaration);
  const std::string near = suggest(name, all);
  return near.empty() ? declaration : near;
}

std::string suggest_dialect(const Dialects& dialects, View name) {
  std::vector<std::string> names = dialects.operator_names();
  std::erase_if(names, [name](View op) {
    return op.find('.') == View::npos || !has_stem(op.substr(op.find('.') + 1), name);
  });
  return names.empty()
             ? ""
             : concat("did you mean ", join(names | std::views::take(kMostNamed), " or "), "?");
}

std::string suggest_abbreviation(const Dialects& dialects, View name) {
  if (digits_of(name).empty()) return {};
  for (const std::string& word : dialects.word_names()) {
    if (word[0] == name[0] && digits_of(word) == digits_of(name))
      return concat("did you mean '", word, "'?");
  }
  return {};
}

}  // namespace regraft::impl
