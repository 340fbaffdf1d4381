// The kernels of the device dialect.
#include <c10/core/impl/VirtualGuardImpl.h>

#include "ops/kernel.hpp"

namespace regraft::impl::runtime {
namespace {

/// Makes the device current and gives the index of the one that was.
std::int64_t exchange_device(Context& context, std::int64_t index) {
  if (index < 0) return -1;
  const c10::Device before = c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
  context.device.reset_device({c10::kCUDA, static_cast<c10::DeviceIndex>(index)});
  return before.index();
}

void enter(Context& c, Stack& s) {
  if (s[0].toInt() >= 0) ++c.guards;
  s = {exchange_device(c, s[0].toInt())};
}

void restore(Context& c, Stack& s) {
  if (s[0].toInt() >= 0) --c.guards;
  exchange_device(c, s[0].toInt());
  s.clear();
}

}  // namespace

Kernel device_kernel(std::string_view op) {
  if (op == "device.enter") return enter;
  return op == "device.restore" ? restore : Kernel();
}

}  // namespace regraft::impl::runtime
