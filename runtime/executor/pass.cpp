#include "executor/pass.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>

#include <utility>

#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

/// The graph already holds its backward and its casts, and some gradients are written in Python.
struct PlainDispatch {
  c10::AutoGradMode no_gradients{false};
  at::AutoDispatchBelowAutograd no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

/// Our streams are those of one GPU. A graph that uses several stays on the current stream of each.
std::unique_ptr<Streams> streams_for(const Routine& routine, const CommContext& comm) {
  const PlainDispatch for_threads_to_inherit;
  if (routine.devices.size() == 1) return cuda_streams(routine.devices[0]);
  if (routine.devices.empty() && comm.thread_seed) return thread_streams(*comm.thread_seed);
  return inline_streams();
}

}  // namespace

Pass::Pass(const Routine& routine, std::optional<Stack> inputs, CommContext& comm,
           RunOptions options)
    : options_(std::move(options)),
      context_{comm},
      streams_(streams_for(routine, comm)),
      execution_(routine, context_, *streams_, std::move(inputs), options_) {}

Stack Pass::run(std::optional<std::size_t> sections) try {
  const PlainDispatch plain;
  Stack outputs = sections ? execution_.run(*sections) : execution_.run();
  if (!ended() && (context_.guards > 0 || context_.resume_draws))
    throw Error({.message = "a step cannot pause inside a device guard or a repeated draw"});
  return outputs;
} catch (...) {
  if (context_.resume_draws) context_.resume_draws();
  context_.comm.gathered.clear();
  throw;
}

}  // namespace regraft::impl::runtime
