#include "kernels/launch.hpp"

#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

namespace regraft::impl::kernels {
namespace {

#ifdef REGRAFT_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

/// Fewer elements are not worth waking another thread for.
constexpr Index kGrain = 32768;

}  // namespace

std::optional<Element> element_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu() && !(kHasCuda && tensor.is_cuda())) return std::nullopt;
  switch (tensor.scalar_type()) {
    case at::kFloat: return Element::f32;
    case at::kBFloat16: return Element::bf16;
    case at::kHalf: return tensor.is_cpu() ? std::nullopt : std::optional(Element::f16);
    default: return std::nullopt;
  }
}

void launch(c10::Device device, const Launch& launch, Index weight) {
  if (launch.tasks == 0) return;
  if (device.is_cpu()) {
    at::parallel_for(0, launch.tasks, 1 + (kGrain / std::max<Index>(launch.width * weight, 1)),
                     [&](Index begin, Index end) { run_on_cpu(launch, begin, end); });
  } else if constexpr (kHasCuda) {
    const c10::DeviceGuard guard(device);
    const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
    const char* complaint = run_on_gpu(launch, stream.native_handle());
    TORCH_CHECK(complaint == nullptr, "a regraft kernel could not start: ", complaint);
  }
}

}  // namespace regraft::impl::kernels
