// The search for the least effort, and the constructs by which rules divide and repeat work.
#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

const char* const kSines = R"(
%x = input : f32[4, 6]
%a = aten.sin(%x) : f32[4, 6]
%b = aten.sin(%a) : f32[4, 6]
%c = aten.sin(%b) : f32[4, 6]
%d = aten.sin(%c) : f32[4, 6]
return %d)";

std::string with_cosines(const std::string& wanted) {
  return R"(rule turn once: aten.sin(x) order by -turn() where turn() < effort() => aten.cos(x)
            ensure enough: r @ return(_) => len([n for n @ aten.cos(_) before r]) >= )" +
         wanted;
}

/// What the expression gives at %b.
std::string at_b(const std::string& expression, const char* body = kSines) {
  const std::string rule =
      "rule r once: n where name(n) == \"%b\" => error text(" + expression + ")";
  return error_of([&] { rewritten(rule, graph_file(body)); });
}

}  // namespace

TEST_CASE("rewriting takes the least effort at which no rule raises an error") {
  CHECK(rewritten(with_cosines("0"), graph_file(kSines)).operators == "sin sin sin sin");
  CHECK(rewritten(with_cosines("1"), graph_file(kSines)).operators == "sin sin sin cos");
  const Outcome three = rewritten(with_cosines("3"), graph_file(kSines));
  CHECK(three.operators == "sin cos cos cos");
  CHECK(three.report.fired.at("turn") == 3);
  CHECK_CONTAINS(error_of([] { rewritten(with_cosines("5"), graph_file(kSines)); }),
                 "'enough' does not hold");
}

TEST_CASE("the cheapest offers of all rules are taken first, and no more than are needed") {
  const auto taking = [](int count, const std::string& price_of_b) {
    const std::string rules = R"(
      rule dear once: y @ aten.sin(x) where name(y) != "%b"
        offer 100 for 2e-6 order by -turn() where accepted() => aten.cos(x)
      rule other once: y @ aten.sin(x) where name(y) == "%b"
        offer bytes(y) for bytes(y) * )" +
                              price_of_b + R"( where accepted() => aten.exp(x)
      ensure enough: r @ return(_) => len([n for n @ aten.sin(_) before r]) <= )";
    return rewritten(rules + std::to_string(4 - count), graph_file(kSines)).operators;
  };
  CHECK(taking(0, "1e-9") == "sin sin sin sin");
  CHECK(taking(1, "1e-9") == "sin exp sin sin");
  CHECK(taking(2, "1e-9") == "sin exp sin cos");
  CHECK(taking(2, "1e-7") == "sin sin cos cos");
  CHECK(taking(4, "1e-7") == "cos exp cos cos");
  CHECK_CONTAINS(error_of([&] { taking(1, "-1"); }), "not negative");
  CHECK_CONTAINS(error_of([] { load("rule r: n offer 1 for 1 => erase n"); }), "says 'once'");
}

TEST_CASE("a rule can call an operator by its name") {
  const auto calling = [](const std::string& arguments) {
    return "rule r once: y @ aten.sin(x) => call(" + arguments + ")";
  };
  const std::string graph = graph_file(kSines);
  CHECK(rewritten(calling(R"("aten." + "cos", [x], [type(y)])"), graph).operators ==
        "cos cos cos cos");
  CHECK_CONTAINS(rewritten(calling(R"("aten.cos", [x], [reshaped(y, [1])])"), graph).refusal,
                 "has the type f32[1]");
  CHECK_CONTAINS(rewritten(calling(R"("aten.cos", [x], [1])"), graph).refusal, "is not a type");
  CHECK(rewritten(calling(R"("aten.cos", with_argument(y, "self", x), results(y))"), graph)
            .operators == "cos cos cos cos");
  CHECK_CONTAINS(
      rewritten(calling(R"("aten.cos", with_argument(y, "other", x), [y])"), graph).refusal,
      "unknown argument");
  for (const auto& [arguments, message] : std::map<std::string, std::string>{
           {R"("aten.nope", [x], [type(y)])", "no operator 'aten.nope'"},
           {R"("return", [x], [type(y)])", "no operator 'return'"},
           {R"("aten.cos", [x, x], [type(y)])", "takes 1 argument, not 2"}}) {
    CHECK_CONTAINS(error_of([&] { rewritten(calling(arguments), graph); }), message);
  }
}

TEST_CASE("axes, recipes and the parts of a text") {
  CHECK_CONTAINS(at_b("axes(n)"), "[[[0, 1]], [[0, 1]]]");
  CHECK_CONTAINS(at_b(R"(split(" a, b.c,", ", "))"), R"(["a", "b.c"])");
  const char* const saving = R"(
    %x = input : f32[4]
    %saved = aten.sin(%x) : f32[4]
    %a = aten.cos(%saved) : f32[4]
    %b = aten.exp(%a) : f32[4]
    return
    backward:
    grad %x = %saved)";
  CHECK_CONTAINS(at_b("recipe([n])", saving), "error: [%a, %b]");
  CHECK_CONTAINS(at_b("recipe([n], n)", saving), "error: [%b]");
}

TEST_CASE("an offloaded value takes no memory, and one rank alone may make it") {
  const std::string rules = R"(
    rule away once: a @ aten.sin(input()) where live_bytes(a) > 0
      => insert away = comm.wait(comm.offload(a)) after a
         insert back = comm.wait(comm.fetch(away)) after away
         redirect last(uses(a)) to back
    rule tell once: w @ comm.wait(comm.offload(_)) => error text(live_bytes(w)))";
  CHECK_CONTAINS(error_of([&] { rewritten(rules, graph_file(kSines)); }), "error: 192");
}

}  // namespace regraft::impl::testing
