// Unknown sizes, ranks and types, and inlining the graphs that have them.
#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::testing {
namespace {

constexpr std::string_view kOperators = R"(op my.f(Tensor x) -> Tensor is pure
op my.apply(Graph body, Any[] inputs) -> Any[] is pure
)";

Outcome applied(const std::string& rules, const std::string& graph) {
  return rewritten(concat(kOperators, rules), graph);
}

std::string from_to(std::string_view operand, std::string_view result) {
  return graph_file(concat("%x = input : ", operand, "\n%y = my.f(%x) : ", result,
                           "\n%z = aten.exp(%y) : ?\nreturn %z"),
                    kOperators);
}

}  // namespace

TEST_CASE("each unknown size gets a number that the file has not used") {
  CHECK_CONTAINS(
      print(read(from_to("f32[?, ?7]", "f32[?, 2*?7]"))),
      "%x = input : f32[?8, ?7]\n  %y = my.f(%x) : f32[?9, 2*?7]\n  %z = aten.exp(%y) : ?\n");
  CHECK_CONTAINS(print(read(from_to("f32[*]", "i64[*]"))), "my.f(%x) : i64[*]");
  CHECK_CONTAINS(error_of([] { read(from_to("float32[*]", "?")); }),
                 "unknown element type 'float32'");
  CHECK_CONTAINS(applied("rule r once: my.f(x) => my.f(my.f(x) : f32[?, 3]) : f32[?, 3]",
                         from_to("f32[?1, 3]", "f32[?2, 3]"))
                     .text,
                 "my.f(%x) : f32[?3, 3]\n  %y = my.f(%x_f) : f32[?2, 3]");
}

TEST_CASE("a replacement need only agree with what is known") {
  const auto fires = [](std::string_view operand, std::string_view result) {
    return applied("rule r: my.f(x) => x", from_to(operand, result)).report.fired.size() == 1;
  };
  CHECK(fires("f32[n, 3]", "f32[?, 3]"));
  CHECK(fires("f32[2, 3]", "f32[*]"));
  CHECK(fires("?", "f32[2]"));
  CHECK_FALSE(fires("f32[?, 3]", "f32[?, 4]"));
  CHECK_FALSE(fires("f32[?, 3]", "f32[?]"));
  CHECK_FALSE(fires("f32[*]", "i64[*]"));
  CHECK_FALSE(fires("f32[n]", "f32[m]"));
}

TEST_CASE("nothing is provable of an unknown size but that it is itself") {
  const auto holds = [](std::string_view condition, std::string_view operand) {
    return !applied(concat("rule r: my.f(x) => x where ", condition), from_to(operand, "?"))
                .report.fired.empty();
  };
  CHECK(holds("shape(x)[0] == shape(x)[1]", "f32[?1, ?1]"));
  CHECK_FALSE(holds("shape(x)[0] == shape(x)[1]", "f32[?, ?]"));
  CHECK_FALSE(holds("shape(x)[0] != shape(x)[1]", "f32[?, ?]"));
  CHECK(holds("dtype(x) == f32 and is_tensor(x)", "f32[*]"));
  CHECK_FALSE(holds("rank(x) >= 0", "f32[*]"));
}

TEST_CASE("a call's type can be made sharper, but not another") {
  const std::string sharpen = "rule r: y @ aten.exp(_) => retype y to inferred_type(y)";
  CHECK_CONTAINS(applied(sharpen, from_to("?", "f32[n, ?4]")).text, "aten.exp(%y) : f32[n, ?4]");
  CHECK_CONTAINS(
      applied("rule r: y @ my.f(_) => retype y to f32[2, 4]", from_to("?", "f32[?, 3]")).refusal,
      "follows from its operator");
}

TEST_CASE("a graph that one node captures for knows its outer values") {
  const auto folded = [](std::string_view more) {
    constexpr std::string_view kRun =
        "op my.run(Graph body, Any[] outer) -> Any[] is pure, captures\n";
    return rewritten(concat(kRun, "use constants"), concat("regraft 1\n", kRun, R"(graph body {
        %a = input : f32[1]
        %b = aten.exp(%a) : f32[1]
        return %b
      }
      graph main {
        %x = input : f32[1]
        %c = constant [2.0] : f32[1]
        %y = my.run(@body, [%c]) : f32[1]
        )",
                                                           more, "\nreturn %y\n}"))
        .report.fired.contains("fold_constant");
  };
  CHECK(folded(""));
  CHECK_FALSE(folded("%z = my.run(@body, [%x]) : f32[1]"));
}

TEST_CASE("a nested graph is inlined with its parameters, and with unknown sizes of its own") {
  const std::string graph = concat("regraft 1\n", kOperators, R"(graph body {
    %a = input : f32[?1]
    %w = param "w" : f32[1]
    %b = my.f(%a) : f32[?2]
    %c = aten.add.Tensor(%b, %w) : f32[?2]
    return %c
  }
  graph main {
    %x = input : f32[4]
    %y = my.apply(@body, [%x]) : f32[?]
    %z = my.apply(@body, [%y]) : f32[?]
    return %z
  })");
  const std::string text = applied("rule r: my.apply(g, xs) => inline(g, xs)", graph).text;
  const std::string main = text.substr(text.find("graph main"));
  CHECK(main.find("my.apply") == std::string::npos);
  CHECK(main.find("param") == main.rfind("param"));
  CHECK(main.find("?2") == std::string::npos);
  CHECK_CONTAINS(applied("rule r: my.apply(g, xs) => inline(g, xs + xs)", graph).refusal,
                 "takes 1 input, not 2");
}

}  // namespace regraft::impl::testing
