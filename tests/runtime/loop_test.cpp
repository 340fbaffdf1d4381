#include <ATen/ops/_efficientzerotensor.h>
#include <ATen/ops/ones.h>

#include "running.hpp"

namespace regraft::impl::testing {
namespace {

Program::Values run_file(const std::string& text, Program::Values inputs) {
  const Module module = read("regraft 1\n" + text);
  CommContext alone;
  return Program(module, module.graphs.back(), {true}).forward(std::move(inputs), alone);
}

std::string loop_over(const std::string& dtype, const std::string& joined = "[0, none]") {
  return "graph body {\n%x = input : " + dtype + "[rows, 1]\n%t = aten.t(%x) : " + dtype +
         "[1, rows]\n%y = aten.neg(%x) : " + dtype +
         "[rows, 1]\n%sum = aten.mm(%t, %x) : " + dtype +
         "[1, 1]\nreturn %y, %sum\n}\ngraph main {\n%x = input : " + dtype +
         "[s0, 1]\n%y, %sum = control.loop(@body, 2, [%x], [0], [], " + joined + ") : " + dtype +
         "[s0, 1], " + dtype + "[1, 1]\nreturn %y, %sum\n}";
}

}  // namespace

TEST_CASE("a loop joins and adds up parts of any count, the last of which may be short") {
  for (const std::int64_t rows : {0, 1, 2, 5}) {
    const at::Tensor x = counting(rows).unsqueeze(1);
    const auto outputs = run_file(loop_over("f32"), {x});
    CHECK(outputs[0].toTensor().equal(x.neg()));
    CHECK(outputs[1].toTensor().equal(x.t().mm(x)));
  }
}

TEST_CASE("a loop adds terms of 16 bits up in 32") {
  const auto outputs = run_file(loop_over("bf16"), {at::ones({2048, 1}, at::kBFloat16)});
  CHECK(outputs[1].toTensor().item<float>() == 2048);
}

TEST_CASE("a loop that does not fit its body is refused") {
  CHECK_CONTAINS(error_of([] { run_file(loop_over("f32", "[0]"), {}); }),
                 "the loop over @body needs one item of 'joined'");
  CHECK_CONTAINS(error_of([] { run_file(loop_over("f32", "[none, none]"), {}); }),
                 "adds up result 0, whose shape depends on the part");
  CHECK_CONTAINS(error_of([] { run_file(loop_over("f32", "[2, none]"), {}); }),
                 "joins result 0 along a dimension that it lacks");
  CHECK_THROWS_AS(run_file(loop_over("f32", "[0, 0]"), {counting(4).view({4, 1})}), c10::Error);
}

TEST_CASE("arithmetic reuses an operand's memory only if nothing else holds it") {
  Run run(R"(
    %x = input : f32[3]
    %y = aten.mul.Tensor(%x, 2) : f32[3]
    return %y)");
  const at::Tensor held = counting(3);
  CHECK(elements(run.forward({held.view(-1)})[0]) == std::vector<float>{0, 2, 4});
  CHECK(elements(held) == std::vector<float>{0, 1, 2});
  Program::Values given{counting(3)};
  const void* const memory = given[0].toTensor().data_ptr();
  const Program::Values made = run.forward(std::move(given));
  CHECK(made[0].toTensor().data_ptr() == memory);
}

TEST_CASE("zeros with no memory are passed over where they are added, and else get some") {
  Run run(R"(
    %x = input : f32[3]
    %added = input : f32[3]
    %read = input : f32[3]
    %a = aten.neg(%x) : f32[3]
    %y = aten.add.Tensor(%added, %a) : f32[3]
    return %y, %read)");
  const at::Tensor zeros = at::_efficientzerotensor({3});
  const auto outputs = run.forward({counting(3), zeros, zeros});
  CHECK(elements(outputs[0]) == std::vector<float>{0, -1, -2});
  CHECK(elements(outputs[1]) == std::vector<float>{0, 0, 0});
}

}  // namespace regraft::impl::testing
