#include <ATen/ops/ones.h>
#include <torch/library.h>

#include "running.hpp"

namespace regraft::impl::testing {
namespace {

c10::weak_intrusive_ptr<c10::StorageImpl>& watched() {
  static c10::weak_intrusive_ptr<c10::StorageImpl> storage{c10::intrusive_ptr<c10::StorageImpl>()};
  return storage;
}

TORCH_LIBRARY(probe, library) {
  library.def("watch(Tensor x) -> ()",
              [](const at::Tensor& x) { watched() = x.storage().getWeakStorageImpl(); });
  library.def("freed() -> bool", [] { return watched().expired(); });
}

}  // namespace

TEST_CASE("forward hands backward what it needs") {
  Run run(R"(
    %x = input : f32[s0]
    %n = aten.sym_size.int(%x, 0) : int<s0>
    %y = aten.mul.Tensor(%x, %x) : f32[s0]
    return %y, none
  backward:
    %dy = input : f32[s0]
    %twice = sym.mul(%n, 2) : int<2*s0>
    %g = aten.addcmul(%dy, %dy, %x, value=%twice) : f32[s0]
    grad %x = %g)");
  CHECK(run.program.saved() == std::vector<std::string>{"x", "n"});
  const auto outputs = run.forward({counting(3)});
  CHECK(elements(outputs[0]) == std::vector<float>{0, 1, 4});
  CHECK(outputs[1].isNone());
  CHECK(elements(run.backward({outputs[2], outputs[3], at::ones(3)})[0]) ==
        std::vector<float>{1, 7, 13});
}

TEST_CASE("a micro-batch is sent, and a message arrives in a size that the inputs tell") {
  Run run(R"(
    %x = input : f32[s0]
    %part = control.micro_batch(%x, 0, 1, 2) : f32[floordiv(s0, 2)]
    comm.send(%part, 0, "all")
    %rows = sym.evaluate([%x]) : int<floordiv(s0, 2)>
    %started = comm.receive([%rows], f32, cpu, 0, "all") : f32[floordiv(s0, 2)]
    %echo = comm.wait(%started) : f32[floordiv(s0, 2)]
    return %echo)");
  CHECK(elements(run.forward({counting(6)})[0]) == std::vector<float>{3, 4, 5});
  CHECK(run.log == Log{"start", "start", "finish", "finish"});
  CHECK_THROWS_WITH(run.forward({counting(5)}),
                    Catch::Matchers::ContainsSubstring("5 rows cannot be split into 2"));
}

TEST_CASE("a product is added to a sum in place, unless the caller holds that") {
  Run run(R"(
    %sum = input : f32[1, 1]
    %x = input : f32[1, 1]
    %more = aten.addmm(%sum, %x, %x) : f32[1, 1]
    return %more)");
  const at::Tensor held = at::ones({1, 1});
  CHECK(elements(run.forward({held, held.mul(3)})[0]) == std::vector<float>{10});
  CHECK(elements(held) == std::vector<float>{1});
  Program::Values own{at::ones({1, 1}), held};
  const void* place = own[0].toTensor().data_ptr();
  const auto results = run.forward(std::move(own));
  CHECK(results[0].toTensor().data_ptr() == place);
}

TEST_CASE("a region's kernel stands for the compute between two collectives") {
  Run run(R"(
    %x = input : f32[2]
    %a = aten.neg(%x) : f32[2]
    %b = aten.mul.Tensor(%a, %x) : f32[2]
    %sent = comm.all_reduce(%b) : f32[2]
    %c = aten.neg(%a) : f32[2]
    %sum = comm.wait(%sent) : f32[2]
    %y = aten.add.Tensor(%sum, %c) : f32[2]
    return %y)");
  const Program program(run.module, run.module.graphs.back(),
                        {.compilable = {false, true, true, false, true, false, true, false}});
  using Names = std::vector<std::string>;
  const auto& regions = program.regions(false);
  REQUIRE(regions.size() == 3);
  CHECK(regions[0].places == std::vector<std::size_t>{1, 2});
  CHECK(regions[0].inputs == Names{"x"});
  CHECK(regions[0].outputs == Names{"a", "b"});
  CHECK(regions[2].inputs == Names{"c", "sum"});

  const runtime::Kernel first = [](runtime::Context& /*context*/, runtime::Stack& stack) {
    stack = {stack[0].toTensor().add(5), stack[0].toTensor().mul(0)};
  };
  const auto outputs = program.forward({counting(2)}, run.comm, {.regions = {first}});
  CHECK(elements(outputs[0]) == std::vector<float>{-5, -6});
}

TEST_CASE("numbers, lists and constants take the forms that boxed calls need") {
  const auto outputs = Run(R"(
    %x = input : f32[4]
    %half = aten.mul.Tensor(%x, 0.5) : f32[4]
    %a, %b = aten.split.Tensor(%half, 2) : f32[2], f32[2]
    %rows = sym.floordiv(-3, -2) : int
    %c = aten.cat([%b, %a]) : f32[4]
    %v = aten.view(%c, [%rows, -1]) : f32[1, 4]
    %i = constant [3, 0] : i64[2]
    %y = aten.index.Tensor(%v, [none, %i]) : f32[1, 2]
    return %y)")
                           .forward({counting(4)});
  CHECK(elements(outputs[0]) == std::vector<float>{0.5, 1});
}

TEST_CASE("a buffer is freed at its last use through any view") {
  const auto outputs = Run(R"(
    %x = input : f32[4]
    %a = aten.neg(%x) : f32[4]
    probe.watch(%a)
    %v = aten.view(%a, [2, 2]) : f32[2, 2]
    %early = probe.freed() : bool
    %y = aten.sum(%v) : f32[]
    %late = probe.freed() : bool
    return %early, %late)",
                           "op probe.watch(Tensor x) -> ()\nop probe.freed() -> bool\n")
                           .forward({counting(4)});
  CHECK_FALSE(outputs[0].toBool());
  CHECK(outputs[1].toBool());
}

TEST_CASE("collectives overlap, pad and average") {
  Run run(R"(
    %shard = input : f32[2]
    %whole = input : f32[3]
    %g = comm.all_gather(%shard, world=2, rows=3) : f32[3]
    %r = comm.reduce_scatter(%whole, world=2, reduce="mean") : f32[2]
    %full = comm.wait(%g) : f32[3]
    %mean = comm.wait(%r) : f32[2]
    return %full, %mean)");
  const auto outputs = run.forward({counting(2), counting(3)});
  CHECK(elements(outputs[0]) == std::vector<float>{0, 1, 0});
  CHECK(elements(outputs[1]) == std::vector<float>{2, 0});
  CHECK(run.log == Log{"start", "start", "finish", "finish"});
}

TEST_CASE("a collective that forward starts for backward is finished in between") {
  Run run(R"(
    %x = input : f32[2]
    %r = comm.all_reduce(%x) : f32[2]
    return
  backward:
    %sum = comm.wait(%r) : f32[2]
    grad %x = %sum)");
  const at::Tensor x = counting(2);
  CHECK(elements(run.backward(run.forward({x}))[0]) == std::vector<float>{0, 3});
  CHECK(elements(x) == std::vector<float>{0, 1});
}

TEST_CASE("what cannot run is an error that names it") {
  using Catch::Matchers::ContainsSubstring;
  CHECK_THROWS_WITH(Run("my.f()\nreturn", "op my.f() -> ()\n"),
                    ContainsSubstring("no kernel for my.f"));
  CHECK_THROWS_WITH(Run("probe.watch()\nreturn", "op probe.watch() -> ()\n"),
                    ContainsSubstring("does not fit"));
  const auto running = [](const std::string& lines) {
    Run("%x = input : f32[2]\n" + lines).forward({counting(2)});
  };
  CHECK_THROWS_WITH(running("%y = aten.neg(%x) : f32[3]\nreturn"),
                    ContainsSubstring("%y is f32[2], but the graph declares f32[3]"));
  CHECK_THROWS_WITH(running("%y = aten.view(%x, [3]) : f32[3]\nreturn"),
                    ContainsSubstring("while running %y = aten.view(%x, [3])"));
  CHECK_THROWS_WITH(running("%g = comm.all_gather(%x, world=4, rows=8) : f32[8]\n%y = "
                            "comm.wait(%g) : f32[8]\nreturn"),
                    ContainsSubstring("planned for 4 ranks, but runs on 2"));
  CHECK_THROWS_WITH(running("%y = sym.mod(1, 0) : int\nreturn"),
                    ContainsSubstring("division by zero"));
}

TEST_CASE("after an exception the remaining collectives still run, on any streams") {
  Run run(R"(
    %x = input : f32[2]
    %bad = aten.view(%x, [3]) : f32[3]
    %r = comm.all_reduce(%bad) : f32[3]
    %sum = comm.wait(%r) : f32[3]
    return %sum)");
  run.comm.thread_seed = GENERATE(std::optional<std::uint64_t>(), 1, 2);
  CHECK_THROWS_WITH(run.forward({counting(2)}), Catch::Matchers::ContainsSubstring("aten.view"));
  CHECK(run.log == Log{"start", "finish"});
}

TEST_CASE("a constant has the strides of its type") {
  const Module module = read(graph_file(R"(
    %a = constant [1, 2, 3, 4] : i64[2, 2] strides[2, 4]
    %b = constant [5, 6, 5, 6] : i64[2, 2] strides[0, 1]
    return %a, %b)"));
  CommContext alone{{{"all", local_transport()}}};
  const auto results = Program(module, module.graphs[0]).forward({}, alone);
  CHECK(results[0].toTensor().strides().vec() == std::vector<std::int64_t>{2, 4});
  CHECK(results[0].toTensor().equal(at::arange(1, 5).view({2, 2})));
  CHECK(results[1].toTensor().strides().vec() == std::vector<std::int64_t>{0, 1});
  CHECK(results[1].toTensor()[1].equal(at::arange(5, 7)));
}

}  // namespace regraft::impl::testing
