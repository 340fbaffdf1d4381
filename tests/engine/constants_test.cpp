// Making constants, and the elements that are known ahead of time.
#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::testing {
namespace {

const std::string kSum = graph_file(R"(
  %x = input : f32[2]
  %a = constant [2.0, 3.0] : f32[2]
  %b = constant [0.5, 0.25] : f32[2]
  %s = aten.add.Tensor(%a, %b) : f32[2]
  %y = aten.mul.Tensor(%x, %s) : f32[2]
  return %y)");

std::string folded(const std::string& graph, std::size_t& questions, const List& answer) {
  const auto rules = load("use constants");
  Module module = read(graph, rules.get());
  const auto evaluate = [&](const Module& call) {
    ++questions;
    CHECK_CONTAINS(print(call), "constant [2.0, 3.0] : f32[2]");
    return answer;
  };
  rewrite(module, *rules, {.oracle = {.evaluate = evaluate}});
  return print(module);
}

}  // namespace

TEST_CASE("a constant has the type of what it replaces, or else its annotation") {
  CHECK_CONTAINS(rewritten(R"(rule r: aten.add.Tensor(constant(xs), constant(ys))
                                => constant([x + y for [x, y] in zip(xs, ys)]))",
                           kSum)
                     .text,
                 "%s = constant [2.5, 3.25] : f32[2]\n");
  CHECK_CONTAINS(rewritten("rule r once: aten.mul.Tensor(x, aten.add.Tensor(..)) => "
                           "aten.div.Tensor(x, constant([2.0]) : f32[])",
                           kSum)
                     .text,
                 "constant [2.0] : f32[]");
  CHECK_CONTAINS(error_of([] {
                   rewritten(
                       "rule r: aten.add.Tensor(a, _) => aten.sub.Tensor(a, constant([1.0, 1.0]))",
                       kSum);
                 }),
                 "nothing tells the type of this constant");
  CHECK_CONTAINS(rewritten("rule r: aten.add.Tensor(_, _) => constant([1.0])", kSum).refusal,
                 "needs a flat list of 2 numbers");
}

TEST_CASE("a new constant has the numbers that its tensor holds") {
  const auto [given, type, expected] = GENERATE(table<std::string, std::string, std::string>({
      {"1.001", "bf16", "constant [1.0]"},
      {"257", "bf16", "constant [256.0]"},
      {"0.1", "f16", "constant [0.0999755859375]"},
      {"1e-8", "f16", "constant [0.0]"},
      {"-inf", "f16", "constant [-inf]"},
      {"nan", "bf16", "constant [nan]"},
      {"true", "f16", "constant [1.0]"},
      {"0.1", "f32", "constant [0.1]"},
      {"2.0", "i32", "constant [2]"},
      {"true", "i64", "constant [1]"},
      {"9223372036854775807", "i64", "constant [9223372036854775807]"},
      {"2", "bool", "constant [true]"},
      {"false", "bool", "constant [false]"},
      {"1e39", "f32", "cannot hold"},
      {"1e5", "f16", "cannot hold"},
      {"5.5", "i64", "a constant of the type i64[] cannot hold [5.5]"},
      {"nan", "i64", "cannot hold"},
      {"128", "i8", "cannot hold"},
      {"-1", "u8", "cannot hold"},
      {"symbol(\"n\")", "i64", "a size in it varies"},
  }));
  const auto done = rewritten(concat("rule r once: aten.mul.Tensor(x, aten.add.Tensor(..)) => "
                                     "aten.mul.Tensor(x, constant([",
                                     given, "]) : ", type, "[])"),
                              kSum);
  CHECK_CONTAINS(done.text + done.refusal, expected);
}

TEST_CASE("constants are twins if their elements and types are equal, and neither is written") {
  const auto shared = [](std::string_view second, std::string_view more = "") {
    return rewritten("use constants", graph_file(concat(R"(
      %a = constant [2.0, 3.0] : f32[2]
      %b = constant )",
                                                        second, "\n", more, R"(
      %y = aten.atan2(%a, %b) : f32[2]
      return %y)")))
        .report.fired.contains("share_constant");
  };
  CHECK(shared("[2.0, 3.0] : f32[2]"));
  CHECK_FALSE(shared("[2.0, 3.5] : f32[2]"));
  CHECK_FALSE(shared("[2.0, 3.0] : f16[2]"));
  CHECK_FALSE(shared("[2.0, 3.0] : f32[2]", "%w = aten.neg_(%b) : f32[2]"));
}

TEST_CASE("the host's evaluator gives the elements of a call on constants") {
  std::size_t questions = 0;
  CHECK_CONTAINS(folded(kSum, questions, List(1, List{2.5, 3.25})), "%s = constant [2.5, 3.25]");
  CHECK(questions == 1);
  CHECK_CONTAINS(folded(kSum, questions, List(1, List{2.5})), "aten.add.Tensor");

  std::string written = kSum;
  written.insert(written.find("  %s ="), "%w = aten.neg_(%a) : f32[2]\n");
  questions = 0;
  CHECK_CONTAINS(folded(written, questions, List(1, List{2.5, 3.25})), "aten.add.Tensor");
  CHECK(questions == 0);
}

TEST_CASE("the host is not asked about a call that sees where elements lie") {
  std::string graph = kSum;
  const std::string sum = "aten.add.Tensor(%a, %b)";
  graph.replace(graph.find(sum), sum.size(), "aten.as_strided(%a, [2], [0])");
  std::size_t questions = 0;
  CHECK_CONTAINS(folded(graph, questions, List(1, List{2.0, 2.0})), "aten.as_strided");
}

TEST_CASE("a dialect tells elements, which follow each edit") {
  const std::string rules = R"(
    op my.sizes(Tensor x) -> Tensor is pure holds shape(x)
    op my.twice(Tensor x) -> Tensor is pure holds [2 * n for n in elements(x)]
    op my.other(Tensor x) -> Tensor is pure
    rule note: y @ my.twice(_) => tag y seen = text(elements(y))
    then
    rule uncover: my.other(x) => x
    then
    rule note_again: y @ my.twice(_) => tag y seen = text(elements(y)))";
  const Outcome outcome = rewritten(rules, graph_file(R"(
    %x = input : f32[n, 3]
    %s = my.sizes(%x) : i64[2]
    %o = my.other(%s) : i64[2]
    %y = my.twice(%o) : i64[2]
    return %y)"));
  CHECK_FALSE(outcome.report.fired.contains("note"));
  CHECK_CONTAINS(outcome.text, R"(seen="[2*n, 6]")");
}

}  // namespace regraft::impl::testing
