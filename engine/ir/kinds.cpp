#include "ir/kinds.hpp"

#include <algorithm>

#include "ir/partial_types.hpp"
#include "ir/text.hpp"

namespace regraft::impl {
namespace {

/// Whether a number of the type `int`, `float` or `bool` fits the kind.
bool number_fits(const Kind& kind, std::string_view number) {
  const std::string_view name = kind.base.name;
  if (name == number || name == "Scalar" || name == "Tensor") return true;
  return number == "int" && (name == "float" || is_dimension(kind));
}

bool word_fits(std::string_view kind, const Term& word, const Dialects& dialects) {
  const WordDeclaration* declared = dialects.find_word(word.as<Word>().name);
  if (declared == nullptr) return false;
  if (!declared->is_type()) return kind == "Any" || kind == declared->kind;
  return (kind == "Any" || kind == "Type") && !type_fault(word, dialects);
}

bool item_fits(const Kind& kind, const Term& item, const Graph& graph, const Dialects& dialects) {
  const std::string_view name = kind.base.name;
  if (const auto* value = item.get<ValueId>()) return type_fits(kind, graph.type(*value));
  if (dtype_of(item) != nullptr)
    return (name == "Any" || name == "Type") && !type_fault(item, dialects);
  if (item.is<Word>()) return word_fits(name, item, dialects);
  if (item.is<Unknown>() || item.is<NodeId>() || item.is<UseId>() || item.is<Size>()) return false;
  if (const auto* items = item.get<List>()) {
    return name == "Any" && std::ranges::all_of(*items, [&](const Term& inner) {
             return item_fits(kind, inner, graph, dialects);
           });
  }
  if (name == "Any") return true;
  if (item.is<std::int64_t>()) return number_fits(kind, "int");
  if (item.is<double>()) return number_fits(kind, "float");
  if (item.is<bool>()) return number_fits(kind, "bool");
  return item.is<std::string>() ? name == "str" : item.is<GraphName>() && name == "Graph";
}

bool is_size(const Term& size) {
  return size.is<Size>() || (size.is<std::int64_t>() && size.as<std::int64_t>() >= 0);
}

std::string unknown(std::string_view what, std::string_view name, const Dialects& dialects) {
  const std::string hint = suggest(name, dialects.word_names());
  return concat("unknown ", what, " '", name, "'", hint.empty() ? "" : "; ", hint);
}

std::optional<std::string> tensor_fault(const TensorType& tensor, const Dialects& dialects) {
  const WordDeclaration* element = dialects.find_word(tensor.dtype);
  if (element == nullptr || element->bytes == 0) {
    return unknown("element type", tensor.dtype, dialects);
  }
  const WordDeclaration* device = dialects.find_word(tensor.device);
  if (tensor.device != kDefaultDevice && (device == nullptr || device->kind != "Device")) {
    return unknown("device", tensor.device, dialects);
  }
  const auto fits_shape = [](const Term& size) { return size.is<Unknown>() || is_size(size); };
  if (!std::ranges::all_of(tensor.shape, fits_shape))
    return "a tensor's sizes must be non-negative integers";
  const auto* strides = tensor.strides.get<List>();
  if (strides != nullptr &&
      (strides->size() != tensor.shape.size() || !std::ranges::all_of(*strides, is_size))) {
    return "a tensor needs one non-negative stride for each dimension";
  }
  return std::nullopt;
}

Term wrapped(const Term& dimension, std::int64_t rank) {
  if (const auto* items = dimension.get<List>()) {
    List all;
    for (const Term& item : *items) all.push_back(wrapped(item, rank));
    return all;
  }
  const auto* index = dimension.get<std::int64_t>();
  return index != nullptr && *index < 0 && *index >= -rank ? Term(*index + rank) : dimension;
}

}  // namespace

bool type_fits(const Kind& kind, const Term& type) {
  const std::string_view name = kind.base.name;
  if (dtype_of(type) != nullptr) return name == "Tensor" || name == "Any";
  if (name == "Any" || type.is<Unknown>()) return true;
  const auto* word = type.get<Word>();
  if (word == nullptr) return kind.optional || kind.optional_items;
  if (is_number_type(type)) return number_fits(kind, word->name);
  return kind.base.parameters.empty() ? word->name == name : *word == kind.base;
}

bool fits(const Kind& kind, const Term& argument, const Graph& graph, const Dialects& dialects) {
  if (argument.is<None>() && kind.optional) return true;
  if (!kind.list) return item_fits(kind, argument, graph, dialects);
  const auto* items = argument.get<List>();
  return items != nullptr && std::ranges::all_of(*items, [&](const Term& item) {
           return (item.is<None>() && kind.optional_items) ||
                  item_fits(kind, item, graph, dialects);
         });
}

std::optional<std::string> type_fault(const Term& type, const Dialects& dialects) {
  if (type.is<None>()) return std::nullopt;  // a result that the operator leaves undefined
  if (type.is<Unknown>()) return std::nullopt;
  if (const auto* tensor = type.get<TensorType>()) return tensor_fault(*tensor, dialects);
  if (const std::string* dtype = dtype_of(type)) return tensor_fault({*dtype, {}}, dialects);
  const auto* word = type.get<Word>();
  if (word == nullptr) return concat(to_string(type), " is not a type");
  if (word->name == "int" && word->parameters.size() == 1 && to_size(word->parameters[0])) {
    return std::nullopt;
  }
  const WordDeclaration* declared = dialects.find_word(word->name);
  if (declared == nullptr || !declared->is_type()) return unknown("type", word->name, dialects);
  if (declared->parameters.size() != word->parameters.size()) {
    return concat("type '", word->name, "' takes ",
                  counted(declared->parameters.size(), "parameter"));
  }
  for (const Term& parameter : word->parameters) {
    const auto* inner = parameter.get<Word>();
    const WordDeclaration* literal = inner != nullptr ? dialects.find_word(inner->name) : nullptr;
    if (parameter.is<std::int64_t>() || parameter.is<std::string>()) continue;
    if (literal != nullptr && !literal->is_type()) continue;
    if (auto fault = type_fault(parameter, dialects)) return fault;
  }
  return std::nullopt;
}

Term canonical_argument(const Graph& graph, NodeId node, std::size_t parameter, Term argument) {
  const Kind& kind = graph.op(node).parameters[parameter].kind;
  if (!is_dimension(kind)) return argument;
  for (const UseId use : graph.operands(node)) {
    if (const auto* tensor = graph.type(graph.value(use)).get<TensorType>()) {
      const std::int64_t rank = std::ssize(tensor->shape) + (kind.base.name == "NewDim" ? 1 : 0);
      return wrapped(argument, std::max<std::int64_t>(rank, 1));
    }
    if (is_partial(graph.type(graph.value(use)))) break;
  }
  return argument;
}

}  // namespace regraft::impl
