#include "executor/step_node.hpp"

#include <ATen/ops/_efficientzerotensor.h>
#include <ATen/ops/empty_permuted.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <memory>
#include <mutex>
#include <utility>
#include <variant>

namespace regraft::impl::runtime {
namespace {

namespace autograd = torch::autograd;

class StepNode final : public autograd::Node {
 public:
  StepNode(const std::vector<Differentiable>& outputs, const Stack& saved, Backward backward)
      : backward_(std::move(backward)) {
    for (const Differentiable& output : outputs) orders_.push_back(output.order);
    for (const c10::IValue& value : saved) {
      if (value.isTensor() && value.toTensor().defined()) {
        saved_.emplace_back(autograd::SavedVariable(value.toTensor().detach(), false));
      } else {
        saved_.emplace_back(value);
      }
    }
  }

  std::string name() const override { return "RegraftStepBackward"; }

  void release_variables() override {
    const std::scoped_lock alone(mutex_);
    saved_.clear();
    backward_ = nullptr;
  }

 private:
  autograd::variable_list apply(autograd::variable_list&& tangents) override {
    auto [backward, values] = unpack();
    if (!autograd::get_current_graph_task_keep_graph()) release_variables();
    std::set<std::size_t> absent;
    for (std::size_t i = 0; const at::Tensor& tangent : std::exchange(tangents, {})) {
      if (!tangent.defined()) absent.insert(i);
      const autograd::InputMetadata& like = input_metadata(i);
      values.emplace_back(tangent.defined() ? laid_out(tangent, i)
                                            : at::_efficientzerotensor_symint(
                                                  like.shape_as_dim_vector(), like.options()));
      ++i;
    }
    return backward(std::move(values), absent);
  }

  std::pair<Backward, Stack> unpack() {
    const std::scoped_lock alone(mutex_);
    TORCH_CHECK(backward_, autograd::ERR_BACKWARD_TWICE);
    Stack values;
    for (const auto& value : saved_) {
      const auto* tensor = std::get_if<autograd::SavedVariable>(&value);
      values.push_back(tensor != nullptr ? tensor->unpack() : std::get<c10::IValue>(value));
    }
    return {backward_, std::move(values)};
  }

  /// As the graph was traced for it.
  at::Tensor laid_out(const at::Tensor& tangent, std::size_t position) const {
    const std::vector<std::int64_t>& order = orders_[position];
    if (order.empty()) return tangent.contiguous();
    if (tangent.permute(order).is_contiguous()) return tangent;
    return at::empty_permuted(tangent.sizes(), order, tangent.options()).copy_(tangent);
  }

  std::vector<std::vector<std::int64_t>> orders_;
  std::vector<std::variant<autograd::SavedVariable, c10::IValue>> saved_;
  Backward backward_;
};

/// Which kind of pointer owns a node depends on PyTorch's version.
template <class T>
auto make_node(auto&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<decltype(arguments)>(arguments)...);
  } else {
    return std::make_shared<T>(std::forward<decltype(arguments)>(arguments)...);
  }
}

}  // namespace

void record_step(const std::vector<at::Tensor>& inputs, const std::vector<Differentiable>& outputs,
                 const Stack& saved, Backward backward) {
  const auto node = make_node<StepNode>(outputs, saved, std::move(backward));
  node->set_next_edges(autograd::collect_next_edges(inputs));
  for (const Differentiable& each : outputs) autograd::set_history(each.output, node);
}

}  // namespace regraft::impl::runtime
