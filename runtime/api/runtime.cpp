#include "regraft/runtime.hpp"

#include <iterator>
#include <utility>

#include "api/access.hpp"
#include "executor/program.hpp"
#include "executor/step.hpp"

#ifdef REGRAFT_NCCL
#include "nccl/transport.hpp"
#endif

namespace regraft {

namespace runtime = impl::runtime;

Ranks::Ranks() : comm_(std::make_shared<runtime::CommContext>()) {
  comm_->groups["all"] = runtime::local_transport();
}

Ranks Ranks::of_process_group(const std::string& name) {
  Ranks ranks;
  ranks.comm_->groups["all"] = runtime::c10d_transport(name);
  return ranks;
}

#ifdef REGRAFT_NCCL
std::string Ranks::nccl_id() { return runtime::nccl_unique_id(); }

Ranks Ranks::with_nccl(const std::string& id, int size, int rank, const std::string& device,
                       std::chrono::milliseconds timeout) {
  Ranks ranks;
  ranks.comm_->groups =
      runtime::nccl_transports({{"all", {id, size, rank}}}, c10::Device(device), timeout);
  return ranks;
}
#else
namespace {
constexpr std::string_view kNoNccl =
    "regraft was built without NCCL, or against a LibTorch for CPUs";
}

std::string Ranks::nccl_id() { impl::misuse(kNoNccl); }

Ranks Ranks::with_nccl(const std::string& /*id*/, int /*size*/, int /*rank*/,
                       const std::string& /*device*/, std::chrono::milliseconds /*timeout*/) {
  impl::misuse(kNoNccl);
}
#endif

Program::Program(const Graph& graph, const std::string& device) {
  runtime::ProgramOptions options;
  if (!device.empty()) options.device.emplace(device);
  program_ = std::make_shared<const runtime::Program>(impl::Access::module(graph),
                                                      impl::Access::unwrap(graph), options);
}

Program::Values Program::forward(Values inputs, Values* saved, const Ranks& ranks) const {
  Values all = program_->forward(std::move(inputs), *ranks.comm_);
  const auto first_saved = all.end() - std::ssize(program_->saved());
  if (saved != nullptr)
    saved->assign(std::move_iterator(first_saved), std::move_iterator(all.end()));
  all.erase(first_saved, all.end());
  return all;
}

Program::Values Program::backward(Values saved, Values inputs, const Ranks& ranks) const {
  if (saved.size() != program_->saved().size()) {
    impl::misuse("backward takes the ", impl::counted(program_->saved().size(), "value"),
                 " that forward saved, not ", saved.size());
  }
  std::ranges::move(inputs, std::back_inserter(saved));
  return program_->backward(std::move(saved), *ranks.comm_);
}

Step::Step(Program program, Ranks ranks)
    : program_(std::move(program)),
      ranks_(std::move(ranks)),
      step_(std::make_shared<runtime::Step>(*program_.program_, *ranks_.comm_)) {}

std::optional<std::string> Step::next() const { return step_->next(); }

Program::Values Step::run(Program::Values inputs) { return step_->run(std::move(inputs)); }

}  // namespace regraft
