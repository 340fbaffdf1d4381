// A test double for eight GPUs. They hold no memory and only know which of them is current.
#include <c10/core/impl/FakeGuardImpl.h>

namespace {

using Devices = c10::impl::FakeGuardImpl<c10::kCUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Devices);

}  // namespace

/// As `torch.cuda._exchange_device`, but a negative index also gives the current device.
extern "C" [[gnu::visibility("default")]] int exchange_device(int index) {
  const c10::DeviceIndex before = Devices::getDeviceIndex();
  if (index >= 0) Devices::setDeviceIndex(static_cast<c10::DeviceIndex>(index));
  return before;
}
