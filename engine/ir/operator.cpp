#include "ir/operator.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

bool contains(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::string traits_text(const Traits& traits) {
  std::vector<std::string> parts;
  for (const TraitFlag& flag : trait_flags()) {
    if (traits.*flag.member) parts.emplace_back(flag.name);
  }
  for (const std::string& effect : traits.effects) parts.push_back("effect(" + effect + ")");
  for (const std::string& effect : traits.reads) parts.push_back("reads(" + effect + ")");
  return parts.empty() ? "" : " is " + join(parts);
}

std::string signature_hint(const Operator& op) { return "it is declared as " + to_string(op); }

std::size_t named_parameter(const Operator& op, std::string_view label, std::size_t argument) {
  const auto found = std::ranges::find(op.parameters, label, &Parameter::name);
  if (found == op.parameters.end()) {
    throw CallError(concat(op.name, " has no argument '", label, "'"), argument,
                    signature_hint(op));
  }
  return static_cast<std::size_t>(found - op.parameters.begin());
}

}  // namespace

std::span<const TraitFlag> trait_flags() {
  static constexpr std::array kFlags = std::to_array<TraitFlag>({
      {"pure", &Traits::pure},
      {"commutative", &Traits::commutative},
      {"view", &Traits::view},
      {"strided", &Traits::strided},
      {"async", &Traits::async},
      {"waits", &Traits::waits},
      {"collective", &Traits::collective},
      {"reduces", &Traits::reduces},
      {"scatters", &Traits::scatters},
      {"releases", &Traits::releases},
      {"buffered", &Traits::buffered},
      {"persists", &Traits::persists},
      {"offloads", &Traits::offloads},
      {"mirrors", &Traits::mirrors},
      {"captures", &Traits::captures},
  });
  return kFlags;
}

bool Operator::affects(std::string_view effect) const {
  return opaque() || contains(traits.effects, effect);
}

bool Operator::reads(std::string_view effect) const {
  return affects(effect) || contains(traits.reads, effect);
}

bool Operator::mutates() const {
  return traits.releases ||
         std::ranges::any_of(parameters, [](const Parameter& p) { return p.kind.written; });
}

bool Operator::removable() const {
  return (role == Role::call || role == Role::constant) && !has_effects() && !mutates();
}

bool Operator::variadic() const { return std::ranges::any_of(results, &Kind::list); }

const Kind& Operator::result_kind(std::size_t index) const {
  return results[std::min(index, results.size() - 1)];
}

std::vector<std::optional<std::size_t>> bind_arguments(const Operator& op,
                                                       std::span<const std::string_view> labels,
                                                       bool partial) {
  std::vector<std::optional<std::size_t>> given(op.parameters.size());
  for (std::size_t i = 0; i < labels.size(); ++i) {
    const auto fail = [&](const auto&... parts) {
      throw CallError(concat(parts...), i, signature_hint(op));
    };
    const bool positional = labels[i].empty();
    if (positional && i > 0 && !labels[i - 1].empty()) {
      fail("a positional argument cannot follow a named one");
    }
    if (positional && i >= given.size()) fail("too many arguments for ", op.name);
    const std::size_t slot = positional ? i : named_parameter(op, labels[i], i);
    const Parameter& parameter = op.parameters[slot];
    if (positional && parameter.keyword_only) {
      fail("argument '", parameter.name, "' of ", op.name, " must be given by name");
    }
    if (given[slot]) fail("argument '", parameter.name, "' is given twice");
    given[slot] = i;
  }
  for (std::size_t slot = 0; slot < given.size() && !partial; ++slot) {
    if (given[slot] || op.parameters[slot].fallback) continue;
    throw CallError(concat(op.name, " needs the argument '", op.parameters[slot].name, "'"),
                    std::nullopt, signature_hint(op));
  }
  return given;
}

Term normalized(const Kind& kind, Term argument) {
  if (kind.base.name != "float") return argument;
  if (const auto* number = argument.get<std::int64_t>()) return static_cast<double>(*number);
  if (!argument.is<List>()) return argument;
  List items = argument.as<List>();
  for (Term& item : items) item = normalized(kind, item);
  return items;
}

std::string to_string(const Kind& kind) {
  std::string out = to_string(Term(kind.base));
  if (!kind.alias.empty()) out += concat("(", kind.alias, kind.written ? "!)" : ")");
  return concat(out, kind.optional_items ? "?" : "", kind.list ? "[]" : "",
                kind.optional ? "?" : "");
}

std::string to_string(const Operator& op) {
  bool starred = false;
  const std::string parameters = join(op.parameters, ", ", [&starred](const Parameter& p) {
    const bool star = p.keyword_only && !std::exchange(starred, true);
    return concat(star ? "*, " : "", to_string(p.kind), " ", p.name,
                  p.fallback ? "=" + to_string(*p.fallback) : "");
  });
  std::string results = join(op.results, ", ", [](const Kind& kind) { return to_string(kind); });
  if (op.results.size() != 1) results = "(" + results + ")";
  return concat(op.name, "(", parameters, ") -> ", results, traits_text(op.traits));
}

}  // namespace regraft::impl
