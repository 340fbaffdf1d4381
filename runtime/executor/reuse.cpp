#include "executor/reuse.hpp"

#include <ATen/ScalarOps.h>

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

namespace regraft::impl::runtime {
namespace {

struct InPlace {
  void (*apply)(const at::Tensor&, const at::Tensor&);
  bool commutes = false;
  bool ignores_zeros = false;
};

/// Null unless the node is arithmetic on two operands, with nothing else to it.
const InPlace* in_place_form(const Graph& graph, NodeId node) {
  using T = const at::Tensor&;
  static const std::map<std::string_view, InPlace> kForms{
      {"aten.add.Tensor", {[](T a, T b) { a.add_(b); }, true, true}},
      {"aten.sub.Tensor", {[](T a, T b) { a.sub_(b); }}},
      {"aten.mul.Tensor", {[](T a, T b) { a.mul_(b); }, true}},
      {"aten.div.Tensor", {[](T a, T b) { a.div_(b); }}}};
  const auto found = kForms.find(graph.op(node).name);
  const bool scales = graph.op(node).parameters.size() > 2 && graph.argument(node, 2) != Term(1);
  return found == kForms.end() || scales ? nullptr : &found->second;
}

bool is_like_result(const Graph& graph, NodeId node, std::size_t argument) {
  const Term given = graph.argument(node, argument);
  const Term& type = graph.type(graph.result(node));
  return given.is<ValueId>() && graph.type(given.as<ValueId>()) == type && type.is<TensorType>() &&
         !type.as<TensorType>().strides.is<Unknown>();
}

/// A view holds its base, which then holds the storage too.
bool is_sole_owner(const at::Tensor& x) {
  if (x.use_count() > 1 || !x.has_storage() || x._is_zerotensor() || x.is_conj() || x.is_neg())
    return false;
  const bool has_base = x.is_view();
  return (!has_base || x._base().use_count() == 1) &&
         x.storage().use_count() == (has_base ? 2U : 1U) && x.storage().resizable() &&
         x.is_non_overlapping_and_dense() && x.nbytes() == x.storage().nbytes() &&
         !x.is_inference();
}

bool is_zeros(const c10::IValue& x) { return x.isTensor() && x.toTensor()._is_zerotensor(); }

/// A result is laid out like the first operand, so the second must be too.
bool prefers_second(const at::Tensor& a, const at::Tensor& b) {
  return !is_sole_owner(a) && is_sole_owner(b) && a.strides() == b.strides();
}

Kernel reusing(Kernel plain, const InPlace& form, bool swaps) {
  return [plain = std::move(plain), &form, swaps](Context& context, Stack& stack) {
    if (swaps && (is_zeros(stack[0]) || prefers_second(stack[0].toTensor(), stack[1].toTensor())))
      std::swap(stack[0], stack[1]);
    const at::Tensor& own = stack[0].toTensor();
    if (form.ignores_zeros && is_zeros(stack[1])) {
      stack[0] = is_sole_owner(own) ? own : own.clone();
    } else if (is_sole_owner(own)) {
      form.apply(own, stack[1].isTensor() ? stack[1].toTensor()
                                          : at::native::wrapped_scalar_tensor(stack[1].toScalar()));
    } else {
      return plain(context, stack);
    }
    stack.resize(1);
  };
}

/// Whether it adds a product to a sum of the result's type, as micro-batches do to a gradient.
bool accumulates_product(const Graph& graph, NodeId node) {
  return graph.op(node).name == "aten.addmm" && graph.argument(node, 3) == Term(1) &&
         graph.argument(node, 4) == Term(1);
}

Kernel accumulating(Kernel plain) {
  return [plain = std::move(plain)](Context& context, Stack& stack) {
    if (!is_sole_owner(stack[0].toTensor()) || !stack[0].toTensor().is_contiguous())
      return plain(context, stack);
    stack[0].toTensor().addmm_(stack[1].toTensor(), stack[2].toTensor());
    stack.resize(1);
  };
}

bool is_only_added(const Graph& graph, ValueId input) {
  return std::ranges::all_of(graph.uses(input), [&](UseId use) {
    const NodeId node = graph.user(use);
    const auto is_computed = [&graph](UseId operand) {
      return graph.op(graph.definition(graph.value(operand))).role == Role::call;
    };
    return graph.op(node).name == "aten.add.Tensor" && in_place_form(graph, node) != nullptr &&
           is_like_result(graph, node, 0) && is_like_result(graph, node, 1) &&
           std::ranges::any_of(graph.operands(node), is_computed);
  });
}

}  // namespace

void reuse_operands(const Graph& graph, Routine& routine) {
  using enum StreamStep::Kind;
  NodeId last_run;
  for (const StreamStep& step : routine.steps) {
    if (step.kind == run) last_run = step.node;
    const InPlace* form = step.node ? in_place_form(graph, step.node) : nullptr;
    const bool reuses = form != nullptr || (step.node && accumulates_product(graph, step.node));
    if (!reuses || !is_like_result(graph, step.node, 0) || step.node != last_run) continue;
    Instruction& instruction = routine.instructions[step.node.index];
    const auto is_operand = [&step](const Operand& o) { return o.source == step.value.index; };
    if (step.kind == run && form == nullptr) {
      instruction.kernel = accumulating(std::move(instruction.kernel));
    } else if (step.kind == run) {
      const bool swaps = form->commutes && is_like_result(graph, step.node, 1);
      instruction.kernel = reusing(std::move(instruction.kernel), *form, swaps);
    } else if ((step.kind == drop || step.kind == free) &&
               std::ranges::any_of(instruction.operands, is_operand)) {
      instruction.spent.push_back(step.value.index);
    }
  }
  for (Destination& input : routine.inputs)
    input.is_only_added = is_only_added(graph, ValueId::at(input.target));
}

}  // namespace regraft::impl::runtime
