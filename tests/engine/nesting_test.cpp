#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

const char* const kGraph = R"(
  %x = input : f32[s0, 4]
  %w = input : f32[4]
  %scale = aten.exp(%w) : f32[4]
  %a = aten.sin(%x) : f32[s0, 4]
  %y = aten.mul.Tensor(%a, %scale) : f32[s0, 4]
  return %y)";

std::string looping(const std::string& type) {
  return R"(rule loop once: y @ aten.mul.Tensor(aten.sin(x), _)
    => let body = nest([x], [y])
       replace y with results(call("control.loop", [body[0], 2, [x], [0], body[1], [0]], [)" +
         type + "]))[0]\n";
}

}  // namespace

TEST_CASE("a nested graph has the nodes between its inputs and outputs, and captures the rest") {
  const Outcome outcome =
      rewritten(looping("y") + "rule later once: aten.sin(x) => aten.cos(x)", graph_file(kGraph));
  CHECK(outcome.operators == "exp control.loop");
  CHECK_CONTAINS(outcome.text, R"(_body1 {
  %x = input : f32[s0, 4]
  %scale = input : f32[4]
  %a = aten.cos(%x) : f32[s0, 4]
  %y = aten.mul.Tensor(%a, %scale) : f32[s0, 4]
  return %y
})");
  CHECK_CONTAINS(outcome.text, "_body1, 2, [%x], [0], [%scale], [0]) : f32[s0, 4]");
}

TEST_CASE("a nested graph goes with a refused firing, and where nothing names it") {
  const std::string before = rewritten("", graph_file(kGraph)).text;
  const Outcome refused = rewritten(looping("reshaped(y, [symbol(\"rows\")])"), graph_file(kGraph));
  CHECK_CONTAINS(refused.refusal, "has the type f32[rows]");
  CHECK(refused.text == before);
  CHECK(rewritten("rule r once: y @ aten.sin(x) => let _ = nest([x], [y])", graph_file(kGraph))
            .text == before);
}

TEST_CASE("what draws random numbers cannot be nested") {
  const Outcome outcome =
      rewritten("rule r once: y @ aten.rand_like(x) => let _ = nest([x], [y])",
                graph_file("%x = input : f32[2]\n%y = aten.rand_like(%x) : f32[2]\nreturn %y"));
  CHECK_CONTAINS(outcome.refusal, "%y cannot be nested");
}

TEST_CASE("a loop costs its body for each part, and holds one part's tensors") {
  const Outcome outcome = rewritten(
      "rule r once: n @ control.loop(..) => tag n figures = [scratch_bytes(n), cost(n) * 1e10]",
      R"(regraft 1
      graph body {
        %x = input : f32[rows, 100]
        %y = aten.sin(%x) : f32[rows, 100]
        %sums = aten.sum.dim_IntList(%y, [1]) : f32[rows]
        return %sums
      }
      graph main {
        %x = input : f32[64, 100]
        %y = control.loop(@body, 16, [%x], [0], [], [0]) : f32[64]
        return %y
      })");
  CHECK_CONTAINS(outcome.text, "{figures=[6464, 77056");
}

}  // namespace regraft::impl::testing
