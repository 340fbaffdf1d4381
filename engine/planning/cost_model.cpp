#include "planning/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {

std::string without_device_indices(std::string_view signature) {
  std::string rest;
  bool in_index = false;
  for (const char next : signature) {
    in_index = next == ':' || (in_index && next >= '0' && next <= '9');
    if (!in_index) rest += next;
  }
  return rest;
}

std::optional<std::int64_t> CostModel::bytes(const Term& type) {
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr) return 0;
  if (const auto known = bytes_.find(type.identity()); known != bytes_.end()) return known->second;
  const WordDeclaration* element = module_.dialects->find_word(tensor->dtype);
  Size total(element != nullptr ? element->bytes : 0);
  for (const Term& size : tensor->shape) total = total * size_of(size);
  return bytes_[type.identity()] = number(total);
}

std::optional<NodeCost> CostModel::cost(const Graph& graph, NodeId node) {
  const Operator& op = graph.op(node);

  const bool idle =
      op.role != Role::call || op.traits.view || op.traits.waits || op.traits.releases;
  std::int64_t moved = 0;
  const auto count = [&](ValueId value) {
    const auto known = bytes(graph.type(value));
    if (known && __builtin_add_overflow(moved, *known, &moved))
      throw ArithmeticError("a node moves too many bytes");
    return known.has_value();
  };
  if (!std::ranges::all_of(graph.results(node), count) ||
      !std::ranges::all_of(graph.operands(node),
                           [&](UseId use) { return count(graph.value(use)); })) {
    return std::nullopt;
  }

  NodeCost cost{.planned = op.traits.collective && planned(graph, node)};
  const Term result =
      graph.result_count(node) > 0 && !idle ? concrete(graph, graph.result(node)) : Term();
  const TypeRule* rule =
      op.id < formulas_.by_operator.size() ? &formulas_.by_operator[op.id] : nullptr;
  const auto stated = [&](std::optional<Code> TypeRule::* part) -> std::optional<double> {
    if (rule == nullptr || !(rule->*part)) return std::nullopt;
    List frame;
    for (const Term& argument : graph.arguments(node)) frame.push_back(concrete(graph, argument));
    frame.insert(frame.end(), {result, moved});
    return apply(graph, *(rule->*part), std::move(frame), rule->frame_size);
  };
  cost.scratch = std::llround(stated(&TypeRule::scratch).value_or(0));
  std::optional<double> seconds = stated(&TypeRule::cost);
  if (op.traits.collective) cost.link_seconds = std::exchange(seconds, std::nullopt).value_or(0);
  if (const auto& measured = conditions_.profile.operators; !measured.empty()) {
    if (const auto found = measured.find(signature(graph, node)); found != measured.end())
      seconds = found->second;
  }
  if (const Function* fallback = formulas_.default_cost; !seconds && !idle && fallback != nullptr) {
    seconds = apply(graph, fallback->body, {moved, result}, fallback->frame_size);
  }
  cost.seconds = seconds.value_or(0);
  return cost;
}

std::optional<std::int64_t> CostModel::resident(const Graph& graph, NodeId parameter) {
  const Function* formula = formulas_.resident_bytes;
  if (formula == nullptr) return bytes(graph.type(graph.result(parameter)));
  const auto total = apply(graph, formula->body, {graph.result(parameter)}, formula->frame_size);
  return total ? std::optional<std::int64_t>(std::llround(*total)) : std::nullopt;
}

Term CostModel::trial(const Graph& body, const List& inputs) const {
  constexpr int kDeepest = 3;
  if (depth_ == kDeepest) return Unknown();
  Conditions conditions = conditions_;
  auto given = inputs.begin();
  for (const NodeId node : body.nodes()) {
    if (body.op(node).role != Role::input || given == inputs.end()) continue;
    const auto* declared = body.type(body.result(node)).get<TensorType>();
    const auto* actual = (given++)->get<TensorType>();
    if (declared == nullptr || actual == nullptr) continue;
    for (std::size_t d = 0; d < std::min(declared->shape.size(), actual->shape.size()); ++d) {
      if (const auto size = number(actual->shape[d]); size && declared->shape[d].is<Size>())
        conditions.sizes[to_string(declared->shape[d])] = *size;
    }
  }
  CostModel prices(formulas_, module_, conditions, depth_ + 1);
  AliasAnalysis aliasing(body);
  Usage usage(body, aliasing, prices);
  const Entry total = usage.sums().total();
  if (total.unknown > 0) return Unknown();
  std::int64_t held = total.all.peak;
  Term outputs;
  for (const NodeId node : body.nodes()) {
    if (body.op(node).role == Role::input)
      held -= prices.bytes(body.type(body.result(node))).value_or(0);
    if (body.op(node).role == Role::output) outputs = prices.concrete(body, body.argument(node, 0));
  }
  return List{total.seconds, held, outputs};
}

bool CostModel::planned(const Graph& graph, NodeId collective) const {
  if (formulas_.planned == nullptr) return true;
  List frame{collective};
  frame.resize(formulas_.planned->frame_size);
  return Evaluator({graph, *module_.dialects}).evaluate(formulas_.planned->body, frame) !=
         Term(false);
}

std::string CostModel::signature(const Graph& graph, NodeId node) const {
  const auto spell = [&](const Term& argument) { return to_string(concrete(graph, argument)); };
  return without_device_indices(
      concat(graph.op(node).name, "(", join(graph.arguments(node), ", ", spell), ")"));
}

Term CostModel::concrete(const Graph& graph, const Term& term) const {
  if (const auto* value = term.get<ValueId>()) {
    const Term held = known_size(graph, term);
    return concrete(graph, held.is<ValueId>() ? graph.type(*value) : held);
  }
  if (term.is<Size>()) {
    const auto known = number(term);
    return known ? Term(*known) : Unknown();
  }
  if (const auto* items = term.get<List>()) {
    List all;
    for (const Term& item : *items) all.push_back(concrete(graph, item));
    return all;
  }
  const auto* tensor = term.get<TensorType>();
  if (tensor == nullptr || std::ranges::none_of(tensor->shape, &Term::is<Size>)) return term;
  const Term shape = concrete(graph, tensor->shape);
  if (std::ranges::any_of(shape.as<List>(), &Term::is<Unknown>)) return Unknown();
  Term strides = concrete(graph, tensor->strides);
  if (strides.is<List>() && std::ranges::any_of(strides.as<List>(), &Term::is<Unknown>))
    strides = Unknown();
  return TensorType{tensor->dtype, shape.as<List>(), tensor->device, strides};
}

std::optional<std::int64_t> CostModel::number(const Term& size) const {
  const auto known = size_of(size).evaluate([this](const std::string& symbol) {
    const auto found = conditions_.sizes.find(symbol);
    return found == conditions_.sizes.end() ? conditions_.other_sizes : found->second;
  });
  return known ? std::optional(std::max<std::int64_t>(*known, 0)) : std::nullopt;
}

std::optional<double> CostModel::apply(const Graph& graph, const Code& code, List frame,
                                       std::size_t size) {
  constexpr double kLargest = 1e18;
  frame.resize(size);
  const Term answer =
      Evaluator(
          {.graph = graph, .dialects = *module_.dialects, .module = &module_, .cost_model = this})
          .evaluate(code, frame);
  if (answer.is<Unknown>() || answer.is<Size>()) return std::nullopt;
  const Term real = normalized({{"float"}}, answer);
  if (real.is<double>() && real.as<double>() >= 0 && real.as<double>() < kLargest)
    return real.as<double>();
  throw Fault(code.where, Misuse("a number from 0 to 1e18", answer, graph).what());
}

}  // namespace regraft::impl
