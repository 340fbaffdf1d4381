// Branches among edits, definitions, fields, tags and libraries.
#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

const std::string kGraph = graph_file(R"(
  %x = input : f32[4, s0]
  %a = aten.sin(%x) : f32[4, s0]
  %b = aten.softmax.int(%a, 1) : f32[4, s0]
  %c = aten.sin(%b) : f32[4, s0]
  return %c)");

/// What the expression gives where `n` is %b.
std::string value_of(const std::string& expression, const std::string& definitions = "") {
  const std::string rule = "\nrule r once: n @ aten.softmax.int(..) => error ";
  const std::string said = error_of([&] {
    rewritten(concat(definitions, rule, "\"<\" + text(", expression, ") + \">\" if provable([",
                     expression, "] != none) else \"<?>\""),
              kGraph);
  });
  const auto start = said.find("error: <");
  return start == std::string::npos ? said : said.substr(start + 8, said.find(">\n") - start - 8);
}

std::string warnings_of(const std::string& rules) {
  return join(load(rules)->warnings, "\n", render);
}

}  // namespace

TEST_CASE("an 'if' among edits takes one branch") {
  const std::string rule = R"(rule r once: y @ aten.sin(x)
    => tag y seen = none
       if x is input() { replace y with aten.cos(x) }
       else if rank(x) == 3 { error "not here" }
       else { let z = aten.exp(x) replace y with z })";
  CHECK(rewritten(rule, kGraph).operators == "cos softmax.int exp");
  CHECK(rewritten("rule r: y @ aten.sin(_) => if false { erase y }", kGraph).report.fired.empty());
  CHECK_CONTAINS(
      rewritten("rule r: y @ aten.sin(x) => if shape(x)[1] > 2 { tag y t }", kGraph).refusal,
      "whether this 'if' holds is not known");
  CHECK_CONTAINS(error_of([] { load("rule r: y => if true { let z = y } erase z"); }),
                 "'z' is not bound");
  CHECK_CONTAINS(error_of([] { load("stage layout rule r: y => if true { erase y }"); }),
                 "a layout rule can only");
}

TEST_CASE("a function binds with 'let', and makes each node once") {
  const std::string rules = R"(
    def square(x) let y = aten.cos(x) => aten.mul.Tensor(y, y)
    rule r once: aten.sin(x @ input()) => square(x))";
  CHECK(rewritten(rules, kGraph).operators == "cos mul.Tensor softmax.int sin");
  const std::string second = "def second(xs) let [_, b, ..] = xs => b";
  CHECK(value_of("second([1, 2, 3])", second) == "2");
  CHECK(value_of("provable(second([1]) == 1 or second([1]) != 1)", second) == "false");
}

TEST_CASE("constants, and defaults of parameters") {
  CHECK(value_of("six", "def three = 3 def six = 2 * three") == "6");
  CHECK(rewritten("def last = 1 rule r: aten.softmax.int(x, last) => x", kGraph).operators ==
        "sin sin");
  CHECK_CONTAINS(error_of([] { load("def end = boundary()"); }), "depends on a graph");
  const std::string scaled = "def f(a, b=2, c=3) = a + b * c";
  CHECK(value_of("[f(1), f(1, 10), f(1, 10, 0)]", scaled) == "[7, 31, 1]");
  CHECK_CONTAINS(value_of("f()", scaled), "takes 3 arguments");
  CHECK_CONTAINS(error_of([] { load("def f(a=1, b) = a + b"); }), "come last");
}

TEST_CASE("a field is an argument of a node, or a position in a list") {
  CHECK(value_of("[n.dim, n.self.self]") == "[1, %x]");
  CHECK(value_of("provable(n.keepdim == true)") == "false");
  CHECK(value_of("[[1, 2].dim, n.dim]", "fields size, dim") == "[2, 1]");
  CHECK_CONTAINS(value_of("n.dimm"), "no operator has an argument 'dimm'");
  CHECK_CONTAINS(value_of("aten.sin"), "expected '(' and the operator's arguments");
}

TEST_CASE("functions on lists and uses") {
  CHECK(value_of("[first([], 1), first([2, 3], ?), last([], 4), last([5, 6], 0)]") ==
        "[1, 2, 4, 6]");
  CHECK(value_of(R"(groups([1, 2, 3, 4], ["a", [0], "a", [0]]))") == "[[1, 3], [2, 4]]");
  CHECK(value_of("runs([1, 2, 3, 4], [true, true, false, true])") == "[[1, 2], [3, 4]]");
  CHECK(value_of("sorted([1, 2, 3, 4], [[1, 2], [0.5], [1, 2], [1]])") == "[2, 4, 1, 3]");
  CHECK_CONTAINS(value_of(R"(sorted([1], ["a"]))"), "numbers, or lists of them");
  CHECK(value_of(R"([provable(about(4, "%a") == 4), about(4, "%a") == about(4, "%a")])") ==
        "[false, true]");
  CHECK_CONTAINS(value_of("groups([1], [])"), "a list of 1 item");
  CHECK(value_of("user(first(uses(n)))") == "%c");
  CHECK(value_of(R"([to_int("-12"), provable(to_int("1x") != 0), join(["a", "b"], "-")])") ==
        R"([-12, false, "a-b"])");
}

TEST_CASE("a tag that is read must be declared or set, and keeps its type") {
  const auto reading = [](const std::string& name) {
    return "def has(n, t) = tagged(n, t) rule r once: n where has(n, \"" + name +
           "\") => erase n\n";
  };
  CHECK_CONTAINS(warnings_of(reading("averagd")), "did you mean 'averaged'?");
  CHECK_CONTAINS(warnings_of("rule r once: n => tag n placment"), "did you mean 'placement'?");
  CHECK(warnings_of("rule r once: n => tag n for_my_host").empty());
  CHECK(warnings_of(reading("mine") + "tag mine: bool").empty());
  CHECK(warnings_of(reading("mine") + "rule s once: n => tag n mine").empty());
  CHECK_CONTAINS(warnings_of(R"(rule r once: n => tag n placement = "sharded")"), "is never");
  CHECK_CONTAINS(warnings_of(R"(rule r once: n where tag_of(n, "rows") == "4" => erase n)"),
                 "holds a number");
  CHECK_CONTAINS(error_of([] { load("tag rows: str"); }), "already has another type");
  CHECK_CONTAINS(error_of([] { load("tag t: integer"); }), "unknown type of tag");
}

TEST_CASE("a library serves the file that uses it, and no further one") {
  CHECK(value_of("same_direction(n, n)", "use lib.uses") == "true");
  CHECK_CONTAINS(value_of("same_direction(n, n)", "use casts"), "unknown function");
  CHECK_CONTAINS(error_of([] { load("use lib.nothing"); }), "lib.uses");
}

TEST_CASE("'follows' orders two sets within each phase") {
  const std::string both =
      "stage step, cleanup rule X1 once: n => tag n t "
      "stage step, check rule X2 once: n => tag n t";
  const auto rules = load_files({{"a.rules", "follows b " + both}, {"b.rules", both}}, 2);
  CHECK(join(rules->passes, " ", &Pass::set) == "b a b a");
}

TEST_CASE("one firing may make as many edits as a value has uses") {
  std::string body = "%x = input : f32[4]\n%v0 = aten.relu_(%x) : f32[4]\n";
  constexpr int kUses = 8000;
  for (int i = 0; i < kUses; ++i)
    body += concat("%v", i + 1, " = aten.mul.Tensor(%v", i, ", %v0) : f32[4]\n");
  const std::string rule = R"(rule r once: y @ aten.relu_(_)
    => for u in uses(y) { insert copy = aten.clone(y) before u redirect u to copy })";
  CHECK(rewritten(rule, graph_file(concat(body, "return %v", kUses))).report.fired.size() == 1);
}

}  // namespace regraft::impl::testing
