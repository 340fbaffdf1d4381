// A step's place in autograd's graph.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <set>
#include <vector>

#include "ops/kernel.hpp"

namespace regraft::impl::runtime {

/// An output that backward takes a tangent for.
struct Differentiable {
  at::Tensor output;
  /// The tangent's dimensions from the outermost in memory, or none if it is contiguous.
  std::vector<std::int64_t> order;
};

/// Runs the sections of backward on the saved values and then the tangents, of which the `absent`
/// ones, which autograd did not give, are zeros with no memory. Gives a gradient for each input, or
/// an undefined one.
using Backward = std::function<std::vector<at::Tensor>(Stack, const std::set<std::size_t>& absent)>;

/// Makes one node the history of the outputs, which must have none. It keeps `saved` as autograd
/// keeps any saved tensor: through the user's hooks, and checked for writes. Unless the graph is
/// retained, it hands backward the only references and then lets go of `backward` too.
void record_step(const std::vector<at::Tensor>& inputs, const std::vector<Differentiable>& outputs,
                 const Stack& saved, Backward backward);

}  // namespace regraft::impl::runtime
