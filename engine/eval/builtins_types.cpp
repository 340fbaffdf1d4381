// Functions on types. Each takes a value, a type or a number, which counts as a scalar.
#include <array>
#include <cctype>

#include "analysis/shapes.hpp"
#include "eval/builtins.hpp"
#include "ir/partial_types.hpp"

namespace regraft::impl {
namespace {

using namespace sort;

Term or_unknown(const std::optional<List>& answer) { return answer ? Term(*answer) : Unknown(); }

Term type_of(const Graph& graph, const Term& term) {
  if (const auto* value = term.get<ValueId>()) return graph.type(*value);
  if (term.is<std::int64_t>() || term.is<Size>()) return Word{"int"};
  if (term.is<double>()) return Word{"float"};
  if (term.is<bool>()) return Word{"bool"};
  if (term.is<UseId>() || term.is<List>() || term.is<std::string>()) {
    throw Misuse("a value, a type or a number", term, graph);
  }
  return term.is<NodeId>() ? Unknown() : term;
}

/// "tensor", "none", or the name of another type, such as "int".
Term kind(const Call& call) {
  const Term type = type_of(call.graph(), call[0]);
  if (dtype_of(type) != nullptr) return "tensor";
  if (const auto* word = type.get<Word>()) return word->name;
  return type.is<Unknown>() ? type : "none";
}

template <Term (*Property)(const Call&, const TensorType&)>
Term of_tensor(const Call& call) {
  const Term type = type_of(call.graph(), call[0]);
  return type.is<TensorType>() ? Property(call, type.as<TensorType>()) : Unknown();
}

Term dtype(const Call& call) {
  const Term type = type_of(call.graph(), call[0]);
  return dtype_of(type) != nullptr ? Term(Word{*dtype_of(type)}) : Unknown();
}

Term device(const Call& /*call*/, const TensorType& type) { return Word{type.device}; }

Term bytes(const Call& call, const TensorType& type) {
  const WordDeclaration* element = call.context().dialects.find_word(type.dtype);
  return element != nullptr ? Term(element_count(type.shape) * Size(element->bytes)) : Unknown();
}

Term strides(const Call& call, const TensorType& /*type*/) {
  return call.context().strides(call.value(0));
}

Term shape_of(const Graph& graph, const Term& term) {
  const Term type = type_of(graph, term);
  if (const auto* tensor = type.get<TensorType>()) return tensor->shape;
  return is_number_type(type) ? Term(List()) : Unknown();
}

Term rank(const Call& call) {
  const Term type = type_of(call.graph(), call[0]);
  if (const auto* tensor = type.get<TensorType>()) return std::ssize(tensor->shape);
  return shape_of(call.graph(), type).is<List>() ? Term(0) : Unknown();
}

/// A list of sizes, with each value replaced by the size that it holds, if all are known.
std::optional<List> sizes(const Call& call, std::size_t argument) {
  List all;
  for (const Term& item : call.list(argument)) {
    all.push_back(known_size(call.graph(), item));
    if (!to_size(all.back())) return std::nullopt;
  }
  return all;
}

std::optional<Strided> layout(const Call& call, ValueId value) {
  const auto* tensor = call.graph().type(value).get<TensorType>();
  const Term steps = tensor != nullptr ? call.context().strides(value) : Unknown();
  if (!steps.is<List>()) return std::nullopt;
  return Strided{tensor->shape, steps.as<List>()};
}

Term tensor(const Call& call) {
  for (const Term& word : {call[0], call[2]}) {
    if (!word.is<Word>()) throw Misuse("a dtype, a shape and a device", word, call.graph());
  }
  const auto shape = sizes(call, 1);
  return shape ? Term(TensorType{call[0].as<Word>().name, *shape, call[2].as<Word>().name})
               : Unknown();
}

/// A size that is not known, or that no tensor could have, is left open.
Term partial_type(const Call& call) {
  if (call[0].is<Unknown>()) return Unknown();
  if (!call[0].is<Word>()) throw Misuse("a dtype", call[0], call.graph());
  if (call[1].is<Unknown>()) return unranked(call[0].as<Word>().name);
  TensorType type{call[0].as<Word>().name, call.list(1)};
  for (Term& size : type.shape) {
    size = known_size(call.graph(), size);
    if (size.is<double>()) throw Misuse("a whole number for a size", size, call.graph());
    if (!to_size(size) || size_of(size).constant().value_or(0) < 0) size = Unknown();
  }
  if (call[2].is<Word>()) type.device = call[2].as<Word>().name;
  return type;
}

Term parameters(const Call& call) {
  const Term type = type_of(call.graph(), call[0]);
  return type.is<Word>() ? Term(type.as<Word>().parameters) : Unknown();
}

Term contiguous(const Call& call) {
  // In a cost formula, a type stands for each value.
  if (const auto* type = call[0].get<TensorType>()) return type->strides.is<None>();
  const auto given = call[0].is<ValueId>() ? layout(call, call.value(0)) : std::nullopt;
  if (!given) return Unknown();
  return same_strides(given->shape, given->strides, contiguous_strides(given->shape));
}

Term broadcast_all(const Call& call) {
  std::optional<List> shape = List();
  for (const Term& operand : call.list(0)) {
    const Term next = shape_of(call.graph(), operand);
    shape = shape && next.is<List>() ? broadcast(*shape, next.as<List>()) : std::nullopt;
  }
  return or_unknown(shape);
}

Term dense(const Call& call) {
  const auto shape = sizes(call, 0);
  return shape ? Term(contiguous_strides(*shape)) : Unknown();
}

Term reshaped(const Call& call) {
  const auto given = call[0].is<ValueId>() ? layout(call, call.value(0)) : std::nullopt;
  const auto shape = sizes(call, 1);
  return or_unknown(given && shape ? reshaped_strides(*given, *shape) : std::nullopt);
}

Term elementwise(const Call& call) {
  const Term shape = broadcast_all(call);
  if (!shape.is<List>()) return Unknown();
  std::vector<Strided> operands;
  for (const Term& operand : call.list(0)) {
    if (!operand.is<ValueId>() || !type_of(call.graph(), operand).is<TensorType>()) continue;
    auto given = layout(call, operand.as<ValueId>());
    if (!given) return Unknown();
    operands.push_back(*std::move(given));
  }
  return or_unknown(elementwise_strides(operands, shape.as<List>()));
}

/// Wraps a function whose answer tells something of its first argument's sizes.
template <Term (*Function)(const Call&)>
Term sized(const Call& call) {
  call.reads_sizes(call[0]);
  return Function(call);
}

Term symbol(const Call& call) {
  const std::string& name = call.text(0);
  const auto is_letter = [](char c) { return c == '_' || (c >= 'a' && c <= 'z'); };
  if (name.empty() || !std::ranges::all_of(name, is_letter))
    throw Misuse("a name of small letters and underscores", call[0], call.graph());
  return Size::symbol(name);
}

/// Any text may name it, as a value's name does.
Term about(const Call& call) {
  const Term estimate = known_size(call.graph(), call[0]);
  if (!estimate.is<std::int64_t>() && !estimate.is<Size>()) return Unknown();
  std::string name = call.text(1);
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  const auto made = Size::call("about", size_of(estimate), Size::symbol("n" + name));
  return made ? Term(*made) : Unknown();
}

Term type(const Call& call) { return type_of(call.graph(), call[0]); }

Term shape(const Call& call) { return shape_of(call.graph(), call[0]); }

constexpr std::array kBuiltins = std::to_array<Builtin>({
    {"type", {kTyped | kNone}, kWord | kNone, sized<type>},
    {"kind", {kTyped | kNone}, kText, kind},
    {"is_tensor",
     {kAny},
     kTruth,
     [](const Call& c) {
       return Term(c[0].is<ValueId>() && dtype_of(c.graph().type(c.value(0))) != nullptr);
     }},
    {"dtype", {kTyped}, kWord, dtype},
    {"device", {kTyped}, kWord, of_tensor<device>},
    {"bytes", {kTyped}, kNumber, sized<of_tensor<bytes>>},
    {"strides", {kNode}, kList, sized<of_tensor<strides>>},
    {"shape", {kTyped}, kList, sized<shape>},
    {"rank", {kTyped}, kNumber, rank},
    {"parameters", {kTyped}, kList, parameters},
    {"contiguous", {kNode}, kTruth, contiguous},
    {"tensor", {kWord, kList, kWord}, kWord, tensor},
    {"partial_type", {kWord, kList}, kWord, partial_type, true},
    {"partial_type", {kWord, kList, kWord}, kWord, partial_type, true},
    {"symbol", {kText}, kNumber, symbol},
    {"about", {kNumber, kText}, kNumber, about},
    {"broadcast", {kList}, kList, sized<broadcast_all>},
    {"dense_strides", {kList}, kList, dense},
    {"reshaped_strides", {kNode, kList}, kList, sized<reshaped>},
    {"elementwise_strides", {kList}, kList, sized<elementwise>},
});

}  // namespace

std::span<const Builtin> type_builtins() { return kBuiltins; }

}  // namespace regraft::impl
