// What the executor calls for one node.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/DeviceGuard.h>

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "comm/collectives.hpp"
#include "comm/comm_context.hpp"
#include "ir/operator.hpp"

namespace regraft::impl::runtime {

using Stack = std::vector<c10::IValue>;

/// The state of one run of one phase.
struct Context {
  CommContext& comm;
  Collectives collectives{};
  /// What the last kernel has left to be sent.
  Transfer prepared{};
  /// Whether that will be on a stream whose events the host can wait for.
  bool on_gpu_streams = false;
  /// Set by the first device guard. It returns the caller to its device, after an exception too.
  c10::OptionalDeviceGuard device{};
  /// How many device guards are open.
  int guards = 0;
  /// Set while a draw is repeated. After an exception it puts the generator back.
  std::function<void()> resume_draws{};
  /// If set, a kernel that runs a graph puts here the most bytes that this held for a while.
  std::optional<std::size_t> scratch_bytes{};
  /// In a loop's body, what the earlier parts have made of each result.
  std::vector<at::Tensor> sums{};
};

/// Takes one argument for each parameter from the stack, and leaves the results there.
using Kernel = std::function<void(Context&, Stack&)>;

/// These give an empty kernel for an operator that they do not have.
Kernel comm_kernel(std::string_view op);
Kernel device_kernel(std::string_view op);
Kernel random_kernel(std::string_view op);
Kernel sym_kernel(std::string_view op);
/// Some lay their result out as its type says.
Kernel parts_kernel(std::string_view op, const Term& result);
/// Looks the operator up in PyTorch's dispatcher. Throws if its schema does not fit `op`.
Kernel dispatcher_kernel(const Operator& op);

}  // namespace regraft::impl::runtime
