// The kernels of the random dialect.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include <mutex>

#include "ops/kernel.hpp"

namespace regraft::impl::runtime {
namespace {

/// Gives the state that the device's generator had.
at::Tensor exchange_state(c10::Device device, const at::Tensor& wanted = {}) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock alone(generator.mutex());
  at::Tensor before = generator.get_state();
  if (wanted.defined()) generator.set_state(wanted);
  return before;
}

void replay(Context& c, Stack& s) {
  const c10::Device device = s[1].toDevice();
  const at::Tensor before = exchange_state(device, s[0].toTensor());
  c.resume_draws = [device, before] { exchange_state(device, before); };
  s = {before};
}

/// The seed is drawn, so each call starts other streams, and the generator has moved on after it.
void fork(Context& /*context*/, Stack& s) {
  const c10::Device device = s[0].toDevice();
  const at::TensorOptions options = at::TensorOptions(at::kLong).device(device);
  const auto seed = at::empty({}, options).random_().item<std::int64_t>();
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock alone(generator.mutex());
  const at::Tensor before = generator.get_state();
  generator.set_current_seed(static_cast<std::uint64_t>(seed) + s[1].toInt());
  s = {before};
}

void resume(Context& c, Stack& s) {
  exchange_state(s[1].toDevice(), s[0].toTensor());
  c.resume_draws = nullptr;
  s.clear();
}

}  // namespace

Kernel random_kernel(std::string_view op) {
  if (op == "random.state")
    return [](Context& /*context*/, Stack& s) { s = {exchange_state(s[0].toDevice())}; };
  if (op == "random.fork") return fork;
  if (op == "random.replay") return replay;
  return op == "random.resume" ? resume : Kernel();
}

}  // namespace regraft::impl::runtime
