#include "executor/step.hpp"

#include <ATen/ops/ones.h>

#include "running.hpp"

namespace regraft::impl::testing {
namespace {

constexpr std::string_view kSplitBackward = R"(
    %w = input : f32[2]
    %x = input : f32[2]
    %y = aten.mul.Tensor(%w, %x) : f32[2]
    return %y
  backward:
    %dy = input : f32[2]
    %dx = aten.mul.Tensor(%dy, %w) : f32[2]
    control.section("weights")
    %own = aten.mul.Tensor(%dy, %x) : f32[2]
    %sent = comm.all_reduce(%own) : f32[2]
    control.section("sums")
    %dw = comm.wait(%sent) : f32[2]
    grad %x = %dx
    grad %w = %dw)";

using Catch::Matchers::ContainsSubstring;
using Floats = std::vector<float>;

}  // namespace

TEST_CASE("micro-batches take turns, and put off the gradients of the weights") {
  Run run(kSplitBackward);
  run.comm.thread_seed = GENERATE(std::optional<std::uint64_t>(), 1, 2);
  CHECK(run.program.sections() == Log{"forward", "backward", "weights", "sums"});
  const at::Tensor w = counting(2).add(2);
  runtime::Step first(run.program, run.comm);
  runtime::Step second(run.program, run.comm);
  CHECK(elements(first.run({w, counting(2)}).at(0)) == Floats{0, 3});
  CHECK(elements(second.run({w, at::ones(2)}).at(0)) == Floats{2, 3});
  CHECK(elements(first.run({at::ones(2)}).at(0)) == Floats{2, 3});
  CHECK(elements(second.run({counting(2)}).at(0)) == Floats{0, 3});
  CHECK(run.log.empty());
  CHECK(first.next() == "weights");
  CHECK(first.run().at(0).isNone());
  CHECK(second.run().at(1).isNone());
  if (!run.comm.thread_seed) CHECK(run.log == Log{"start", "start"});
  CHECK(elements(first.run().at(1)) == Floats{0, 3});
  CHECK(elements(second.run().at(1)) == Floats{0, 3});
  CHECK_FALSE(first.next());
  CHECK_THROWS_WITH(first.run(), ContainsSubstring("no section left"));
}

TEST_CASE("a whole backward runs through its sections") {
  Run run(kSplitBackward);
  Stack values = run.forward({counting(2).add(2), counting(2)});
  values.erase(values.begin());
  values.emplace_back(at::ones(2));
  const Stack gradients = run.backward(values);
  CHECK(elements(gradients.at(0)) == Floats{2, 3});
  CHECK(elements(gradients.at(1)) == Floats{0, 3});
}

TEST_CASE("a step that is given up ends the transfers that it has started") {
  Run run(kSplitBackward);
  {
    runtime::Step step(run.program, run.comm);
    step.run({counting(2), counting(2)});
    step.run({at::ones(2)});
    CHECK_THROWS_WITH(step.run({at::ones(2)}), ContainsSubstring("'weights' takes no inputs"));
    step.run();
  }
  CHECK(run.log == Log{"start", "finish"});
}

TEST_CASE("a section that fails still joins the collectives of the later ones") {
  Run run(R"(
    %x = input : f32[2]
    %bad = aten.view(%x, [3]) : f32[3]
    control.section("exchange")
    %sent = comm.all_reduce(%bad) : f32[3]
    %y = comm.wait(%sent) : f32[3]
    return %y)");
  runtime::Step step(run.program, run.comm);
  CHECK_THROWS_WITH(step.run({counting(2)}), ContainsSubstring("invalid for input"));
  CHECK(run.log == Log{"start", "finish"});
  CHECK_FALSE(step.next());
}

}  // namespace regraft::impl::testing
