// Tells whether anyone wants to see a tensor's gradient, which Python can only in part.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace regraft::impl::python {

/// The result tells whether the tensor has a hook, retains its gradient, or is an input of the
/// running `autograd.grad`. It keeps the tensor's autograd node, and not the tensor.
std::function<bool()> watch_gradient(const at::Tensor& tensor);

}  // namespace regraft::impl::python
