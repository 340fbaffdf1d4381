#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

/// Whether the rule's head matches the last of the lines, which follow some inputs.
bool matches(const std::string& head, std::string_view lines) {
  const std::string graph =
      graph_file(concat("%x = input : f32[2, 3]\n%y = input : f32[2, 3]\n%d = input : f32[s0, "
                        "3]\n%n = input : int<s0>\n",
                        lines, "\nreturn"));
  return !rewritten(concat("rule r once: root @ ", head, " => tag root hit"), graph)
              .report.fired.empty();
}

bool holds(const std::string& condition) {
  return matches("aten.mul.Tensor(d, x) where " + condition,
                 "%r = aten.mul.Tensor(%d, 2) : f32[s0, 3]");
}

}  // namespace

TEST_CASE("arguments match by signature, not by spelling") {
  const auto [head, line, expected] = GENERATE(table<std::string, std::string, bool>({
      {"aten.sub.Tensor(a, b)", "aten.sub.Tensor(%x, %y, alpha=1)", true},
      {"aten.sub.Tensor(a, b)", "aten.sub.Tensor(%x, %y, alpha=2)", false},
      {"aten.sub.Tensor(a, ..)", "aten.sub.Tensor(%x, %y, alpha=2)", true},
      {"aten.sub.Tensor(other=1, ..)", "aten.sub.Tensor(%x, 1)", true},
      {"aten.sub.Tensor(a, 1)", "aten.sub.Tensor(%x, 1.0)", false},
      {"aten.sub.Tensor(a, 0.0)", "aten.sub.Tensor(%x, -0.0)", false},
      {"aten.sub.Tensor(a, a)", "aten.sub.Tensor(%x, %y)", false},
      {"aten.sub.Tensor(a, b)", "aten.sub.Tensor(%x, %x)", true},
      {"aten.dropout(a, 0, _)", "aten.dropout(%x, 0.0, true)", true},
      {"aten.cumsum(a, -1)", "aten.cumsum(%x, 1)", true},
      {"aten.cumsum(a, 1)", "aten.cumsum(%x, -1)", true},
      {"aten.cumsum(a, 0)", "aten.cumsum(%x, -1)", false},
      {"aten.unsqueeze(a, 2)", "aten.unsqueeze(%x, -1)", true},
      {"aten.permute(a, [-1, d])", "aten.permute(%x, [1, 0])", true},
      {"aten.cat([a, ..rest]) where len(rest) == 2", "aten.cat([%x, %y, %x])", true},
      {"aten.cat([a, b])", "aten.cat([%x, %y, %x])", false},
      {"aten._to_copy(a, dtype=bf16)", "aten._to_copy(%x, dtype=bf16)", true},
      {"aten._to_copy(a, dtype=bf16)", "aten._to_copy(%x, dtype=f16)", false},
      {"aten.add.Tensor(2, a)", "aten.add.Tensor(%x, 2)", true},
      {"aten.add.Tensor(2, a, alpha=_)", "aten.add.Tensor(%x, 2, alpha=3)", false},
      {"aten.sub.Tensor(2, a)", "aten.sub.Tensor(%x, 2)", false},
      {"aten.mul.Tensor(a, b) where name(a) == \"%y\"", "aten.mul.Tensor(%x, %y)", true},
      {"aten.view(a, s) where s == shape(a)", "aten.view(%d, [%n, 3])", true},
  }));
  CAPTURE(head, line);
  CHECK(matches(head, concat("%r = ", line, " : f32[2, 3]")) == expected);
}

TEST_CASE("a pattern names one result of several") {
  const std::string lines =
      "%v, %i = aten.max.dim(%x, 0) : f32[3], i64[3]\n%r = aten.neg(%i) : i64[3]";
  CHECK(matches("aten.neg(aten.max.dim(a, 0)[1])", lines));
  CHECK_FALSE(matches("aten.neg(aten.max.dim(a, 0)[0])", lines));
}

TEST_CASE("a condition holds only if it is provable") {
  CHECK(holds("shape(d)[0] >= 0 and shape(d)[1] == 3 and numel(d) == 3 * shape(d)[0]"));
  CHECK(holds("shape(d)[0] > 1 or rank(d) == 2"));
  CHECK(holds("not provable(shape(d)[0] > 1)"));
  const std::string undecided =
      GENERATE("shape(d)[0] > 1", "shape(d)[0] == 1", "shape(d)[5] == 1", "dtype(x) == f16",
               "[s in shape(d) if s > 1] == [3]", "any([s > 5 for s in shape(d)])");
  CAPTURE(undecided);
  CHECK_FALSE(holds(concat("rank(d) == 2 and (", undecided, ")")));
  CHECK_FALSE(holds(concat("rank(d) == 2 and not (", undecided, ")")));
}

TEST_CASE("expressions evaluate as in Python") {
  const std::string condition = GENERATE(
      "1 + 2 * 3 == 7", "-7 // 2 == -4 and -7 % 2 == 1", "1 / 2 == 0.5", "1.5KiB == 1536",
      "[1, 2, 3][-1] == 3 and [1, 2, 3][1:] == [2, 3] and [1, 2, 3][:-2] == [1]",
      "[n * n for n in range(4) if n > 1] == [4, 9]", "[n in [1, 2] if n > 1] == [2]",
      "[n in [1] for n in [1, 2]] == [true, false]", "sum([1, 2]) == 3 and none([false])",
      "(1 if false else 2) == 2", R"(matches("a.0.b", "a.*.b") and "0" in "a.0" + "")",
      "d is input() and not root is aten.neg(_)", "type(d) == tensor(f32, shape(d), cpu)",
      "bytes(tensor(bf16, [3], cuda:1)) == 6", "users(d) == [root] and value(first(uses(d))) == d");
  CAPTURE(condition);
  CHECK(holds("rank(d) == 2 and " + condition));
  CHECK_FALSE(holds(concat("rank(d) == 2 and not (", condition, ")")));
}

TEST_CASE("single_use counts slots and return") {
  const std::string rule = "rule r: aten.relu(n @ aten.neg(x)) => aten.abs(x) where single_use(n)";
  const std::string body =
      "%x = input : f32[2]\n%n = aten.neg(%x) : f32[2]\n%r = aten.relu(%n) : f32[2]\n";
  CHECK(rewritten(rule, graph_file(body + "return %r")).operators == "abs");
  CHECK(rewritten(rule, graph_file(body + "return %r, %n")).operators == "neg relu");
}

TEST_CASE("rules run to a fixpoint, the earlier one winning") {
  const std::string graph = graph_file(R"(
    %x = input : f32[2]
    %unused = aten.exp(%x) : f32[2]
    %a = aten.sin(%x) : f32[2]
    %b = aten.cos(%a) : f32[2]
    %y = aten.relu(%b) : f32[2]
    return %y)");
  const Outcome outcome = rewritten(R"(
    rule first: aten.cos(x) => aten.neg(aten.tanh(x))
    rule second: aten.cos(x) => aten.abs(x)
    rule third: aten.tanh(aten.sin(x)) => aten.neg(x)
    rule fourth: aten.neg(aten.neg(x)) => x)",
                                    graph);
  CHECK(outcome.operators == "exp relu");
  CHECK(outcome.report.fired ==
        std::map<std::string, std::size_t>{{"first", 1}, {"third", 1}, {"fourth", 1}});
}

TEST_CASE("a condition that a later firing makes true is tried again") {
  const Outcome outcome = rewritten(R"(
    rule fuse: aten.relu(n @ aten.neg(x)) => aten.abs(x) where single_use(n)
    rule bypass: aten.cos(aten.neg(x)) => aten.cos(x))",
                                    graph_file(R"(
    %x = input : f32[2]
    %n = aten.neg(%x) : f32[2]
    %r = aten.relu(%n) : f32[2]
    %c = aten.cos(%n) : f32[2]
    return %r, %c)"));
  CHECK(outcome.operators == "abs cos");
}

TEST_CASE("a replacement inherits the name and the tags, and new names follow their operands") {
  const Outcome outcome =
      rewritten("rule r: aten.silu(x) => aten.mul.Tensor(x, aten.sigmoid(x))", graph_file(R"(
    %x = input : f32[2]
    %y = aten.silu(%x) : f32[2] {id=7}
    %z = aten.silu(%x) : f32[2]
    return %y, %z)"));
  CHECK_CONTAINS(outcome.text,
                 "%x_sigmoid = aten.sigmoid(%x) : f32[2] {id=7}\n"
                 "  %y = aten.mul.Tensor(%x, %x_sigmoid) : f32[2] {id=7}\n"
                 "  %x_sigmoid_2 = aten.sigmoid(%x) : f32[2]\n");
}

TEST_CASE("rewriting that does not end names its rules") {
  const std::string graph =
      graph_file("%x = input : f32[2]\n%y = aten.sin(%x) : f32[2]\nreturn %y");
  const auto error = [&graph](const std::string& rules) {
    return error_of([&] { rewritten(rules, graph); });
  };
  CHECK_CONTAINS(
      error("rule to: aten.sin(x) => aten.cos(x)\nrule back: aten.cos(x) => aten.sin(x)"),
      "still fire: back, to");
  CHECK_CONTAINS(error("rule grow: aten.sin(x) => aten.sin(aten.neg(x))"), "still fire: grow");
  CHECK(rewritten("rule grow once: aten.sin(x) => aten.sin(aten.neg(x))", graph).operators ==
        "neg sin");
}

TEST_CASE("a rule's own mistake at run time is located") {
  const std::string graph =
      graph_file("%x = input : f32[2]\n%y = aten.sin(%x) : f32[2]\nreturn %y");
  const auto [rule, message] = GENERATE(table<std::string, std::string>({
      {"rule r: aten.sin(x) => x where first([x][0])", "1:32: error: expected a list, but got %x"},
      {"rule r: aten.sin(x) => x where first([1])",
       "1:32: error: expected true or false, but got 1"},
      {"rule r: aten.sin(x) => aten.digamma(x)", "1:24: error: nothing tells the type"},
      {"rule r: y @ aten.sin(x) => error \"no \" + name(y)", "1:28: error: no %y"},
      {"rule r required: aten.sin(x) => x", "1:6: error: rule 'r' matched %y but was refused"},
  }));
  CHECK_CONTAINS(error_of([&] { rewritten(rule, graph); }), message);
}

}  // namespace regraft::impl::testing
