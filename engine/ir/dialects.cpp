#include "ir/dialects.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

constexpr std::array kBuiltInKinds = std::to_array<std::string_view>(
    {"Tensor", "Scalar", "Dim", "NewDim", "str", "Type", "Graph", "Any"});

Operator structure(Role role, std::string name, std::vector<Parameter> parameters, bool result) {
  return {.name = std::move(name),
          .parameters = std::move(parameters),
          .results = std::vector<Kind>(result ? 1 : 0, Kind{{"Any"}}),
          .traits = {.pure = true},
          .role = role,
          .standard = true};
}

}  // namespace

std::string to_string(const WordDeclaration& word) {
  if (!word.is_type()) {
    return concat("literal ", word.kind, " = ", word.name, word.indexed ? ":N" : "");
  }
  return concat("type ", word.name,
                word.parameters.empty() ? "" : "<" + join(word.parameters) + ">",
                word.bytes == 0 ? "" : concat(" bytes ", word.bytes));
}

Dialects::Dialects() {
  const Kind any{{"Any"}};
  const Kind many{.base = {"Any"}, .list = true};
  // In the order of `Role`, which `structural` relies on.
  declare(structure(Role::param, "param", {{{{"str"}}, "name"}}, true));
  declare(structure(Role::input, "input", {}, true));
  declare(structure(Role::constant, "constant", {{any, "elements"}}, true));
  declare(structure(Role::output, "return", {{many, "values"}}, false));
  declare(structure(Role::boundary, "backward", {}, false));
  declare(structure(Role::grad, "grad", {{any, "target"}, {any, "gradient"}}, false));
  declare(WordDeclaration{.name = "int", .standard = true});
  declare(WordDeclaration{.name = "float", .standard = true});
  declare(WordDeclaration{.name = "bool", .bytes = 1, .standard = true});
}

Dialects::Dialects(std::shared_ptr<const Dialects> parent)
    : parent_(std::move(parent)), inherited_(parent_->operator_count()) {}

Operator& Dialects::declare(Operator op) {
  op.id = static_cast<std::uint32_t>(operator_count());
  Operator& stored = operators_.emplace_back(std::move(op));
  operators_by_name_.emplace(stored.name, &stored);
  return stored;
}

void Dialects::declare(WordDeclaration word) {
  std::string name = word.name;
  words_.emplace(std::move(name), std::move(word));
}

const Operator* Dialects::find_operator(std::string_view name) const {
  if (const auto found = operators_by_name_.find(name); found != operators_by_name_.end()) {
    return found->second;
  }
  return parent_ ? parent_->find_operator(name) : nullptr;
}

Operator* Dialects::find_own_operator(std::string_view name) {
  const auto found = operators_by_name_.find(name);
  return found == operators_by_name_.end() ? nullptr : found->second;
}

const Operator& Dialects::structural(Role role) const {
  return parent_ ? parent_->structural(role) : operators_.at(static_cast<std::size_t>(role) - 1);
}

const WordDeclaration* Dialects::find_word(std::string_view name) const {
  const std::string_view stem = name.substr(0, name.find(':'));
  if (const auto found = words_.find(stem); found != words_.end()) {
    return stem == name || found->second.indexed ? &found->second : nullptr;
  }
  return parent_ ? parent_->find_word(name) : nullptr;
}

bool Dialects::has_kind(std::string_view name) const {
  if (std::ranges::find(kBuiltInKinds, name) != kBuiltInKinds.end()) return true;
  if (const WordDeclaration* word = find_word(name)) return word->is_type();
  return std::ranges::any_of(words_, [name](const auto& w) { return w.second.kind == name; }) ||
         (parent_ && parent_->has_kind(name));
}

bool Dialects::has_parameter(std::string_view name) const {
  const auto takes_it = [name](const Operator& op) {
    return std::ranges::count(op.parameters, name, &Parameter::name) > 0;
  };
  return std::ranges::any_of(operators_, takes_it) || (parent_ && parent_->has_parameter(name));
}

std::vector<std::string> Dialects::operator_names() const {
  auto names = parent_ ? parent_->operator_names() : std::vector<std::string>();
  for (const Operator& op : operators_) names.push_back(op.name);
  return names;
}

std::vector<std::string> Dialects::word_names() const {
  auto names = parent_ ? parent_->word_names() : std::vector<std::string>();
  for (const auto& [name, word] : words_) names.push_back(name);
  return names;
}

std::vector<std::string> Dialects::kind_names() const {
  auto names = parent_ ? parent_->kind_names()
                       : std::vector<std::string>(kBuiltInKinds.begin(), kBuiltInKinds.end());
  for (const auto& [name, word] : words_) names.push_back(word.is_type() ? name : word.kind);
  return names;
}

}  // namespace regraft::impl
