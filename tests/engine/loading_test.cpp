#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

std::string order_of(const RuleSet& rules) {
  return join(rules.passes, " ",
              [](const Pass& pass) { return join(pass.rules(), "+", &Rule::name); });
}

std::string rule(std::string_view name) { return concat("\nrule ", name, ": aten.sin(x) => x\n"); }

}  // namespace

TEST_CASE("a mistake in a rule file is refused with its place and cause") {
  const auto [text, message] = GENERATE(table<std::string, std::string>({
      {"rule r aten.neg(x) => x", "my.rules:1:8: error: expected ':', found 'aten.neg'"},
      {"rule r: aten.neg(x)", "1:20: error: expected '=>', but nothing follows"},
      {"rule r: aten.neg(x) =>\nrule s: aten.neg(x) => x", "1:23: error: expected a replacement"},
      {"rule r: aten.neg(x => x", "1:20: error: expected ',' or ')'"},
      {"rule r: aten.sigmod(x) => x", "did you mean 'aten.sigmoid'?"},
      {"rule r: torch.ops.aten.neg.default(x) => x", "write just aten.neg"},
      {"rule r: aten.mean(x, [1], true) => x", "these arguments would fit aten.mean.dim"},
      {"rule r: aten._to_copy(x, dtype=float32) => x", "'float32' is not declared"},
      {"rule r: aten.gelu(x, approximate='tanh') => x", "a string stands in double quotes"},
      {"rule r: aten.neg(%x) => x", "a rule's variables have no %"},
      {"rule r: aten.neg(x) => x if rank(x) == 1", "a rule's condition follows 'where'"},
      {"use my.ops", "a path stands in double quotes"},
      {"rule r approximate 2: aten.neg(x) => x", "1:20: error: a tolerance must be below 1"},
      {"rule r: neg(x) => x", "1:9: error: unknown function 'neg'"},
      {"rule r: aten.neg(x) => y", "1:24: error: 'y' is not bound"},
      {"rule r: aten.neg(x, y) => x", "1:21: error: too many arguments"},
      {"rule r: aten.neg(x, dim=1) => x", "1:21: error: aten.neg has no argument 'dim'"},
      {"rule r: aten.cumsum(x, \"a\") => x", "1:24: error: argument 'dim' takes Dim"},
      {"rule r: aten.neg(aten.max.dim(x, 0)) => x", "does not have exactly one result"},
      {"rule r: aten.neg(x) => x where single_us(x)", "did you mean 'single_use'?"},
      {"rule r: aten.neg(x) => x where rank(x, 1)", "'rank' takes 1 argument, not 2"},
      {"rule r: aten.neg(x) => x where x == aten.neg(x)", "would create a node"},
      {"rule r: aten.neg(x) => x where [1 if true]", "this 'if' has no 'else'"},
      {"rule r: aten.neg(x) => let x = 1", "1:28: error: 'x' is already bound"},
      {"rule r: aten.neg(x) => x where 1KB2", "'1KB2' is not a number"},
      {rule("r") + rule("r"), "4:6: error: this file already has a rule 'r'"},
      {"stage layout\nrule r: p @ param(_) => erase p", "a layout rule can only 'tag'"},
      {"stage steps", "unknown stage 'steps'"},
      {"stage step, late", "unknown phase 'late'"},
      {"use zero4", "1:5: error: there is no standard rule set 'zero4'"},
      {"use \"gone.rules\"", "1:5: error: there is no file"},
      {"use \"my.rules\"", "in a cycle: my.rules -> my.rules"},
      {"op my.f(Tensr x) -> Tensor", "1:9: error: unknown kind 'Tensr'"},
      {"op my.f(int x=1.5) -> ()", "the default 1.5 does not fit int"},
      {"op my.f(Tensor x) -> Tensor is pur", "1:32: error: unknown trait 'pur'"},
      {"op aten.neg(Tensor a, int b) -> Tensor", "already declared differently"},
      {"option n: int = true", "this default is not of the type int"},
      {"rule r: aten.neg(x) => x where " + std::string(100'000, '('), "nested more than 200 deep"},
      {"rule r: aten.neg(x) => x where 1" + join(std::vector<std::string>(100'000, "+1"), ""),
       "nested more than"},
  }));
  CHECK_CONTAINS(error_of([&] { load(text); }), message);
}

TEST_CASE("all mistakes of a file are reported at once") {
  const std::string error =
      error_of([] { load("rule a: aten.neg(x) => y\nrule b: aten.negg(x) => x"); });
  CHECK_CONTAINS(error, "my.rules:1:24");
  CHECK_CONTAINS(error, "my.rules:2:9");
}

TEST_CASE("options are typed and checked") {
  const std::string text =
      "option limit: bytes = 1KiB\noption on: bool = false\noption scale: float = 1";
  CHECK(load(text)->options.at("limit") == Term(1024));
  CHECK(load(text)->options.at("scale") == Term(1.0));
  CHECK(load(text, {{"limit", "1.5 MB"}})->options.at("limit") == Term(1'500'000));
  CHECK(load(text, {{"on", "True"}})->options.at("on") == Term(true));
  CHECK_CONTAINS(error_of([&] { load(text, {{"limit", "-1"}}); }),
                 "option 'limit' takes bytes, not '-1'");
  CHECK_CONTAINS(error_of([&] { load(text, {{"limit", ""}}); }), "option 'limit' takes bytes");
  CHECK_CONTAINS(error_of([&] { load(text, {{"limt", "1"}}); }), "did you mean 'limit'?");
  CHECK_CONTAINS(error_of([&] { load(text, {{"world", "0"}}); }), "option 'world' cannot be 0");
  const std::string refused = error_of([&] { load(text, {{"world", "x"}}); });
  CHECK(refused.find("error:") == refused.rfind("error:"));
  CHECK_CONTAINS(error_of([&] { load(text, {{"mesh", "dp:2"}}); }), "dp_replicate, dp_shard, ep");
}

TEST_CASE("a mistake in a definition gives no message at its uses") {
  const std::string message = error_of([] {
    load(
        "def f(x) = max(x)\ndef g(x) = f(x)\ndef k = f(1)\npattern p(x) = aten.neg(x) where g(x)\n"
        "rule r: p(x) => x\nrule s: aten.neg(x) => x where k");
  });
  CHECK_CONTAINS(message, "'max' takes 2 arguments");
  CHECK(message.find("error:") == message.rfind("error:"));
}

TEST_CASE("a size is read as people type it") {
  const auto size = [](const std::string& typed) {
    return load("option limit: bytes = 0", {{"limit", typed}})->options.at("limit");
  };
  for (const char* typed : {"60GB", "60gb", "60Gb", "60G", "60 g", "60000m", "0.06T", "6e7k",
                            "6e10", "60_000_000_000", "60000000000b"}) {
    CAPTURE(typed);
    CHECK(size(typed) == Term(std::int64_t{60'000'000'000}));
  }
  for (const char* typed : {"1.5GiB", "1.5gib", "1.5GIB", "1.5Gi", "1536 mi"}) {
    CAPTURE(typed);
    CHECK(size(typed) == Term(std::int64_t{3} << 29));
  }
  for (const char* typed : {"G", "1.5", "60i", "60gg", "60bb", "-1g", "1,5G", "inf", "1e30"}) {
    CAPTURE(typed);
    CHECK_CONTAINS(error_of([&] { size(typed); }), "option 'limit' takes bytes");
  }
  CHECK_CONTAINS(error_of([] { load("option seconds: float = 0", {{"seconds", "5m"}}); }),
                 "option 'seconds' takes float");
}

TEST_CASE("use splices rules in once, and brings the public definitions") {
  const std::pair<std::string, std::string> library{
      "lib.rules", "def yes() = true\ndef _own() = true" + rule("b")};
  const auto with = [&library](const std::string& text) {
    return load_files({{"my.rules", text}, library});
  };
  CHECK(order_of(*with(rule("a") + "use \"lib.rules\" use \"lib.rules\"" + rule("c") +
                       "where yes()")) == "a+b+c");
  CHECK_CONTAINS(error_of([&] { with("use \"lib.rules\"" + rule("a") + "where _own()"); }),
                 "unknown function");
  CHECK_CONTAINS(
      error_of([&] { load_files({library, {"my.rules", rule("a") + "where yes()"}}, 2); }),
      "unknown function 'yes'");
}

TEST_CASE("sets run by stage, then by before and after, then by phase, then as given") {
  const auto order = [](const std::string& a, const std::string& b, const std::string& c) {
    return order_of(*load_files(
        {{"a.rules", a + rule("a")}, {"b.rules", b + rule("b")}, {"c.rules", c + rule("c")}}, 3));
  };
  CHECK(order("", "", "") == "a b c");
  CHECK(order("", "", "stage capture") == "c a b");
  CHECK(order("stage step, release", "", "stage step, cleanup") == "c b a");
  CHECK(order("after b", "", "") == "b a c");
  CHECK(order("after c", "stage step, offload", "stage step, release") == "b c a");
  CHECK(order("stage step, cleanup", "", "before a") == "c a b");
  CHECK(order("after absent", "", "") == "a b c");
  CHECK_CONTAINS(error_of([&] { order("after b", "after a", ""); }), "form a cycle");
}

TEST_CASE("a graph takes the rules of its stage, and the others are noted") {
  const Outcome outcome =
      rewritten("stage capture" + rule("early"), "regraft 1\ngraph g(stage=step) {\nreturn\n}\n");
  REQUIRE(outcome.report.skipped.size() == 1);
  CHECK_CONTAINS(outcome.report.skipped[0].message, "were not applied: early");
}

}  // namespace regraft::impl::testing
