// Runs a job where its tensors are.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "kernels/jobs.hpp"

namespace regraft::impl::kernels {

/// None if the kernels cannot take this tensor's dtype on its device.
std::optional<Element> element_of(const at::Tensor& tensor);

/// On PyTorch's threads for the CPU, or on the GPU's current stream. A task touches `weight` rows.
void launch(c10::Device device, const Launch& launch, Index weight = 1);

}  // namespace regraft::impl::kernels
