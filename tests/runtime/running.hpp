// Runs graphs on a double for two ranks.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>

#include <mutex>

#include "executor/program.hpp"

#undef CHECK  // LibTorch's
#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {

using namespace runtime;
using Log = std::vector<std::string>;

/// Two ranks that hold equal data, but for the other's term of an all-reduce, which is twice ours.
/// It reads its input and writes its output only on completion, so that freeing the one early
/// shows, and reading the other.
class MirrorTransport final : public Transport {
 public:
  explicit MirrorTransport(Log& log) : log_(log) {}
  int size() const override { return 2; }
  int rank() const override { return 1; }
  Completion all_gather(const at::Tensor& out, const at::Tensor& in) override {
    return later(out, [in] { return in.flatten().repeat(2); });
  }
  Completion reduce_scatter(const at::Tensor& out, const at::Tensor& in, int divisor) override {
    return later(out, [in, divisor] { return in.flatten().chunk(2)[1].mul(2).div(divisor); });
  }
  Completion all_reduce(const at::Tensor& in_place) override {
    return later(in_place, [in_place] { return in_place.mul(3); });
  }
  Completion all_to_all(const at::Tensor& out, const at::Tensor& in, Counts /*sent*/,
                        Counts /*received*/) override {
    return later(out, [in] { return in; });
  }
  /// The other rank sends back what it was sent last.
  Completion send(const at::Tensor& in, int /*to*/) override {
    return later(echo_ = in.new_empty(in.sizes()), [in] { return in; });
  }
  Completion receive(const at::Tensor& out, int /*from*/) override {
    return later(out, [echo = echo_] { return echo; });
  }

 private:
  Completion later(const at::Tensor& out, const auto& result) {
    note("start");
    return [this, out, result] {
      note("finish");
      out.copy_(result().view_as(out));
    };
  }
  void note(const char* event) {
    const std::scoped_lock alone(mutex_);
    log_.emplace_back(event);
  }

  std::mutex mutex_;
  Log& log_;
  at::Tensor echo_;
};

struct Run {
  explicit Run(std::string_view body, std::string_view declarations = "")
      : module(read(graph_file(body, declarations))),
        program(module, module.graphs.back(), {true}) {}
  Program::Values forward(Program::Values inputs) {
    return program.forward(std::move(inputs), comm);
  }
  Program::Values backward(Program::Values inputs) {
    return program.backward(std::move(inputs), comm);
  }

  Module module;
  Program program;
  Log log;
  CommContext comm{{{"all", std::make_shared<MirrorTransport>(log)}}};
};

inline std::vector<float> elements(const c10::IValue& value) {
  const at::Tensor tensor = value.toTensor().contiguous();
  return {tensor.data_ptr<float>(), tensor.data_ptr<float>() + tensor.numel()};
}

inline at::Tensor counting(std::int64_t count) { return at::arange(count, at::kFloat); }

}  // namespace regraft::impl::testing
