// The kernels of the comm and device dialects.
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/kernel.hpp"

namespace regraft::runtime {
namespace {

Collectives& planned_for(Context& context, const c10::IValue& world) {
  TORCH_CHECK(world.toInt() == context.collectives.world(), "the graph was planned for ",
              world.toInt(), " ranks, but runs on ", context.collectives.world());
  return context.collectives;
}

bool is_mean(const c10::IValue& reduce) {
  const std::string& name = reduce.toStringRef();
  TORCH_CHECK(name == "sum" || name == "mean", "a reduction is sum or mean, not ", name);
  return name == "mean";
}

/// Makes the device current and gives the index of the one that was.
std::int64_t exchange_device(Context& context, std::int64_t index) {
  if (index < 0) return -1;
  const c10::Device before = c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
  context.device.reset_device({c10::kCUDA, static_cast<c10::DeviceIndex>(index)});
  return before.index();
}

}  // namespace

Kernel comm_kernel(std::string_view op) {
  if (op == "comm.all_gather") {
    return [](Context& c, Stack& s) {
      s = {planned_for(c, s[1]).all_gather(s[0].toTensor(), s[2].toInt())};
    };
  }
  if (op == "comm.reduce_scatter") {
    return [](Context& c, Stack& s) {
      s = {planned_for(c, s[1]).reduce_scatter(s[0].toTensor(), is_mean(s[2]))};
    };
  }
  if (op == "comm.all_reduce") {
    return [](Context& c, Stack& s) {
      s = {c.collectives.all_reduce(s[0].toTensor(), is_mean(s[1]))};
    };
  }
  if (op == "comm.all_to_all") {
    return [](Context& c, Stack& s) { s = {planned_for(c, s[1]).all_to_all(s[0].toTensor())}; };
  }
  if (op == "comm.wait") return [](Context& c, Stack& s) { c.collectives.wait(s[0].toTensor()); };
  // A release is its buffer's last use, and the executor drops every value at its last use.
  if (op == "comm.release") return [](Context& /*context*/, Stack& s) { s.clear(); };
  return {};
}

Kernel device_kernel(std::string_view op) {
  if (op == "device.enter")
    return [](Context& c, Stack& s) { s = {exchange_device(c, s[0].toInt())}; };
  if (op != "device.restore") return {};
  return [](Context& c, Stack& s) {
    exchange_device(c, s[0].toInt());
    s.clear();
  };
}

}  // namespace regraft::runtime
