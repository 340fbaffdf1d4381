// Makes a build of PyTorch without CUDA say that it has it, which autograd needs of fake CUDA
// tensors. It must be loaded before PyTorch first asks.
#include <ATen/detail/CUDAHooksInterface.h>

namespace at {
namespace {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*none*/) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex /*device*/) const override { return true; }
};

}  // namespace

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
