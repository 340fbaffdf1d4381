// The kernels as PyTorch's operators, which rules/dialects/regraft.ops describes.
#pragma once

namespace regraft::impl::kernels {

/// Once is enough. The Python package adds their fake implementations and their gradients.
void register_operators();

}  // namespace regraft::impl::kernels
