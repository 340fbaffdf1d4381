// What the engine does for a rule that would otherwise be refused, and where that ends.
#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::testing {
namespace {

const std::string kShare = R"(
  op my.kernel(Tensor x) -> Tensor is pure
  op my.draw(Tensor x) -> Tensor is effect(random) strides strides(x)
  rule share once: y @ aten.mm(x, _)
    let products = [n for n @ aten.mm(x, _) in users(x)] where len(products) > 1 and y == first(products)
    let weights = [w for aten.mm(_, w) in products]
    => let whole = aten.mm(x, aten.cat(weights, 1))
       let parts = aten.split_with_sizes(whole, [shape(w)[1] for w in weights], 1)
       for i in range(len(products)) { replace products[i] with parts[i] })";

/// The lines follow `%p = mm(%x, %a)`. `T` and `W` stand for the types of products and weights.
std::string after_product(std::string lines, bool exact = false) {
  for (const auto& [mark, type] : {std::pair(": T", ": f32[2, 4]"), {": W", ": f32[4, 4]"}}) {
    for (std::size_t at = 0; (at = lines.find(mark, at)) != std::string::npos;)
      lines.replace(at, 3, type);
  }
  return concat("regraft 1\nop my.kernel(Tensor x) -> Tensor is pure\n",
                "op my.draw(Tensor x) -> Tensor is effect(random)\ngraph g",
                exact ? "(strides=exact)" : "", R"( {
    %x = input : f32[2, 4]
    %a = input : f32[4, 4]
    %b = input : f32[4, 4]
    %p = aten.mm(%x, %a) : f32[2, 4]
    )",
                lines, "\n}\n");
}

void refused(const std::string& rules, const std::string& graph, const std::string& reason) {
  const Outcome outcome = rewritten(rules, graph);
  CAPTURE(graph);
  CHECK_CONTAINS(outcome.refusal, reason);
  CHECK(outcome.text == print(read(graph)));
}

constexpr std::string_view kSecond =
    "\n%q = aten.mm(%x, %t) : T\n%y = aten.mul.Tensor(%p, %q) : T\nreturn %y";
constexpr std::string_view kBoth = "%q = aten.mm(%x, %b) : T\n";

}  // namespace

TEST_CASE("a pure operand moves up, with what it is computed from") {
  CHECK(rewritten(kShare,
                  after_product(concat("%e = aten.exp(%b) : W\n%t = aten.t(%e) : W", kSecond)))
            .operators == "exp t cat mm split_with_sizes mul.Tensor");
  const std::string late =
      rewritten(kShare, after_product(concat("%u = input : W\n%t = input : W", kSecond))).text;
  CHECK(late.find("%u = input") < late.find("%t = input"));
  CHECK(late.find("%t = input") < late.find("aten.cat"));
}

TEST_CASE("an operand stays where it has an effect, depends on the match, or would pass a write") {
  refused(kShare, after_product(concat("%t = aten.rand_like(%b) : W", kSecond)),
          "%t is used before its definition");
  refused(kShare, after_product(concat("%t = aten.cat([%p, %p]) : W", kSecond)),
          "before its definition");
  refused(kShare, after_product(concat("%w = aten.neg_(%b) : W\n%t = aten.exp(%b) : W", kSecond)),
          "%t cannot move across %w");
}

TEST_CASE("strides are inferred again until they no longer differ") {
  const std::string text = rewritten(kShare, after_product(concat(kBoth, R"(
    %v = aten.view(%q, [2, 2, 2]) : f32[2, 2, 2]
    %t = aten.transpose.int(%v, 0, 1) : f32[2, 2, 2] strides[2, 4, 1]
    %s = aten.sum(%t) : f32[]
    %y = aten.mul.Tensor(%p, %s) : T
    return %y)"),
                                                           true))
                               .text;
  CHECK_CONTAINS(text, "%v = aten.view(%q, [2, 2, 2]) : f32[2, 2, 2] strides[8, 2, 1]\n");
  CHECK_CONTAINS(text, "f32[2, 2, 2] strides[2, 8, 1]\n");
  CHECK_CONTAINS(text, "%y = aten.mul.Tensor(%p, %s) : f32[2, 4]\n");
}

TEST_CASE("other strides are refused where they show") {
  const auto using_q = [](std::string_view line, bool exact) {
    return after_product(
        concat(kBoth, line,
               "\n%s = aten.sum(%u) : f32[]\n%y = aten.mul.Tensor(%p, %s) : T\nreturn %y"),
        exact);
  };
  for (const bool exact : {false, true}) {
    CHECK(rewritten(kShare, using_q("%u = aten.view(%q, [2, 2, 2]) : f32[2, 2, 2]", exact))
              .report.fired.size() == 1);
    refused(kShare, using_q("%u = aten.view(%q, [8]) : f32[8]", exact), "%u depends on them");
  }
  refused(kShare, using_q("%u = my.kernel(%q) : T", true), "%u depends on them");
  refused(kShare, using_q("%u = my.draw(%q) : T", true), "%u depends on them");
  refused(kShare, after_product(concat(kBoth, "%y = aten.exp(%p) : T\nreturn %y, %q"), true),
          "the caller sees");
}

TEST_CASE("other strides may not make a view of a copy that is written") {
  const std::string rule =
      "rule r: aten.add.Tensor(x, 0) => aten.clone(x, memory_format=contiguous_format)";
  const auto reshaping = [](std::string_view then) {
    return graph_file(concat(R"(
      %x = input : f32[2, 2]
      %t = aten.t(%x) : f32[2, 2]
      %a = aten.add.Tensor(%t, 0) : f32[2, 2]
      %r = aten.reshape(%a, [4]) : f32[4]
      %w = aten.)",
                             then, R"((%r) : f32[4]
      %y = aten.sum(%a) : f32[]
      return %y, %w)"));
  };
  CHECK(rewritten(rule, reshaping("neg")).report.fired.size() == 1);
  refused(rule, reshaping("neg_"), "%r depends on them");
}

TEST_CASE("a pattern sees through equal views") {
  const auto with_views = [](std::string_view second, std::string_view between = "") {
    return graph_file(concat(R"(
      %h = input : f32[2, 2, 2]
      %a = input : f32[4, 4]
      %x = aten.view(%h, [2, 4]) : f32[2, 4]
      %p = aten.mm(%x, %a) : f32[2, 4]
      %z = )",
                             second, " : f32[2, 4]\n", between, R"(
      %q = aten.mm(%z, %a) : f32[2, 4]
      %y = aten.mul.Tensor(%p, %q) : f32[2, 4]
      return %y)"));
  };
  CHECK(rewritten(kShare, with_views("aten.view(%h, [2, 4])")).operators ==
        "view cat mm split_with_sizes mul.Tensor");
  CHECK(rewritten(kShare, with_views("aten.as_strided(%h, [2, 4], [1, 2])")).report.fired.empty());
  CHECK(rewritten(kShare, with_views("aten.view(%h, [2, 4])", "%w = aten.neg_(%h) : f32[2, 2, 2]"))
            .report.fired.empty());
  // Where no pattern asks for them, the users are a value's own.
  CHECK_CONTAINS(rewritten("rule r: x @ aten.view(..) => tag x count = len([n for n in users(x)])",
                           with_views("aten.view(%h, [2, 4])"))
                     .text,
                 "count=1");
}

TEST_CASE("a rule may change a type that all users accept") {
  const std::string rule = "rule r changes types: aten._to_copy(x, dtype=f32) => x";
  const auto widened = [](std::string_view lines) {
    return graph_file(
        concat("%x = input : bf16[2, 2]\n%o = input : f32[2, 2]\n%w = aten._to_copy(%x, dtype=f32) "
               ": f32[2, 2]\n",
               lines, "\nreturn %y"));
  };
  const std::string compared =
      widened("%n = aten.neg(%w) : f32[2, 2]\n%y = aten.gt.Scalar(%n, 0) : bool[2, 2]");
  CHECK_CONTAINS(rewritten(rule, compared).text, "%n = aten.neg(%x) : bf16[2, 2]");
  refused("rule r: aten._to_copy(x, dtype=f32) => x", compared,
          "has the type bf16[2, 2], not f32[2, 2]");
  refused(rule, widened("%y = aten.neg(%w) : f32[2, 2]"), "the caller sees");
  refused(rule, widened("%y = aten.mm(%w, %o) : f32[2, 2]"), "%y depends on it");
}

TEST_CASE("only a dialect can vouch for operands whose dtypes come to differ") {
  const std::string rules = R"(
    op my.blend(Tensor a, Tensor b) -> bool is pure
    rule r changes types: aten._to_copy(x, dtype=f32) => x)";
  const auto blending = [](std::string_view other) {
    return graph_file(
        concat("%x = input : bf16[2]\n%o = input : f32[2]\n"
               "%w = aten._to_copy(%x, dtype=f32) : f32[2]\n%y = my.blend(%w, ",
               other, ") : bool\nreturn %y"));
  };
  CHECK_CONTAINS(rewritten(rules, blending("%w")).text, "my.blend(%x, %x)");
  CHECK_CONTAINS(rewritten(rules, blending("%o")).refusal, "%y depends on it");
}

}  // namespace regraft::impl::testing
