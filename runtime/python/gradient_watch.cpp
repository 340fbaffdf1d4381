#include "gradient_watch.hpp"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

namespace regraft::impl::python {

std::function<bool()> watch_gradient(const at::Tensor& tensor) {
  return [node = torch::autograd::impl::gradient_edge(tensor).function] {
    if (!node->tensor_pre_hooks().empty() || !node->pre_hooks().empty() ||
        !node->retains_grad_hooks().empty())
      return true;
    const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
    if (wanted == nullptr) return false;
    const auto found = wanted->find(node.get());
    return found != wanted->end() && found->second.captures_ != nullptr;
  };
}

}  // namespace regraft::impl::python
