#include "ir/partial_types.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

bool is_unknown(const Term& size) {
  const auto* symbolic = size.get<Size>();
  return size.is<Unknown>() ||
         (symbolic != nullptr && symbolic->text().find('?') != std::string::npos);
}

bool is_unranked(const Term& type) { return type.is<Word>() && type.as<Word>().name == kUnranked; }

Term with_sizes(const TensorType& type, const auto& size_at) {
  TensorType changed = type;
  for (std::size_t d = 0; d < type.shape.size(); ++d) changed.shape[d] = size_at(d);
  return changed;
}

void each_value(auto& module, const auto& visit) {
  for (auto& graph : module.graphs) {
    for (const NodeId node : graph.nodes()) {
      for (const ValueId value : graph.results(node)) visit(graph, value);
    }
  }
}

std::uint64_t highest_number(const Module& module) {
  std::uint64_t highest = 0;
  each_value(module, [&highest](const Graph& graph, ValueId value) {
    if (!is_partial(graph.type(value))) return;
    const std::string text = to_string(graph.type(value));
    for (auto at = text.find('?'); at != std::string::npos; at = text.find('?', at + 1)) {
      std::uint64_t number = 0;
      std::from_chars(&text[at + 1], text.data() + text.size(), number);
      highest = std::max(highest, number);
    }
  });
  return highest;
}

}  // namespace

Term unranked(std::string dtype) { return Word{std::string(kUnranked), {Word{std::move(dtype)}}}; }

const std::string* dtype_of(const Term& type) {
  if (const auto* tensor = type.get<TensorType>()) return &tensor->dtype;
  return is_unranked(type) ? &type.as<Word>().parameters[0].as<Word>().name : nullptr;
}

bool is_partial(const Term& type) {
  const auto* tensor = type.get<TensorType>();
  return tensor != nullptr ? std::ranges::any_of(tensor->shape, is_unknown)
                           : type.is<Unknown>() || is_unranked(type);
}

bool compatible(const Term& a, const Term& b) {
  if (same_type(a, b)) return true;
  if (a.is<Unknown>() || b.is<Unknown>()) return !a.is<None>() && !b.is<None>();
  if (dtype_of(a) == nullptr || dtype_of(b) == nullptr || *dtype_of(a) != *dtype_of(b))
    return false;
  if (is_unranked(a) || is_unranked(b)) return true;
  const auto agree = [](const Term& x, const Term& y) {
    return x == y || is_unknown(x) || is_unknown(y);
  };
  return a.as<TensorType>().device == b.as<TensorType>().device &&
         std::ranges::equal(a.as<TensorType>().shape, b.as<TensorType>().shape, agree);
}

Term sharpened(const Term& preferred, const Term& other) {
  if (preferred.is<Unknown>() || (is_unranked(preferred) && !other.is<Unknown>())) return other;
  if (!preferred.is<TensorType>() || !other.is<TensorType>()) return preferred;
  return with_sizes(preferred.as<TensorType>(), [&](std::size_t d) {
    const Term& own = preferred.as<TensorType>().shape[d];
    const Term& given = other.as<TensorType>().shape[d];
    return own.is<Unknown>() || (is_unknown(own) && !is_unknown(given)) ? given : own;
  });
}

Term anonymized(const Term& type) {
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr) return type;
  return with_sizes(*tensor, [tensor](std::size_t d) {
    return is_unknown(tensor->shape[d]) ? Term(Unknown()) : tensor->shape[d];
  });
}

Term numbered(const Term& type, Module& module) {
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr || std::ranges::none_of(tensor->shape, &Term::is<Unknown>)) return type;
  if (module.unknown_sizes == 0) module.unknown_sizes = highest_number(module);
  return with_sizes(*tensor, [&](std::size_t d) {
    return tensor->shape[d].is<Unknown>() ? Term(Size::symbol(concat("?", ++module.unknown_sizes)))
                                          : tensor->shape[d];
  });
}

void number_unknown_sizes(Module& module) {
  each_value(module, [&module](Graph& graph, ValueId value) {
    const Term type = numbered(graph.type(value), module);
    if (type.identity() != graph.type(value).identity()) graph.set_type(value, type);
  });
}

}  // namespace regraft::impl
