#include "tools/explain.hpp"

#include "support/catch.hpp"
#include "support/fixtures.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::testing {
namespace {

const std::string kGraph = graph_file(R"(
  %w = param "fc.weight" : f32[64, 32]
  %x = input : f32[s0, 32]
  %t = aten.t(%w) : f32[32, 64] {module="fc", source="model.py:7"}
  %m = aten.mm(%x, %t) : f32[s0, 64]
  %s = aten.tanh(%m) : f32[s0, 64]
  %y = aten.mul.Tensor(%s, %m) : f32[s0, 64]
  %a = aten.add.Tensor(%y, 1.0, alpha=2) : f32[s0, 64] {source="model.py:9"}
  %n = aten.neg(%a) : f32[s0, 64]
  %nn = aten.neg(%n) : f32[s0, 64]
  %v, %i = aten.max.dim(%nn, 1) : f32[s0], i64[s0]
  %c = aten.cat([%v, %v]) : f32[2*s0]
  %e = aten.exp(%c) : f32[2*s0]
  %z = aten.zero_(%c) : f32[2*s0]
  %l = aten.log(%e) : f32[2*s0]
  return %l)");

std::string answer(const std::string& rules, const Question& question) {
  const auto set = load(rules);
  Module module = read(kGraph, set.get());
  return explain(module, *set, question);
}

}  // namespace

TEST_CASE("explain names what stopped a rule") {
  const auto [rules, told] = GENERATE(table<std::string, std::string>({
      {"rule r: aten.mul.Tensor(x, aten.sigmoid(x)) => x",
       "1:28: note: at %y, argument 'other' of %y is %m, which comes from aten.mm, not "
       "aten.sigmoid"},
      {"rule r: aten.mul.Tensor(x, x) => x", "argument 'other' of %y is %m, but 'x' is already %s"},
      {"rule r: aten.add.Tensor(x, _) => x",
       "argument 'alpha' of %a is 2, but the pattern leaves it at its default, 1"},
      {"rule r: aten.add.Tensor(x, 1, ..) => x", "1 and 1.0 differ"},
      {"rule r: aten.add.Tensor(x, aten.neg(_), ..) => x",
       "is 1.0, which is no result of aten.neg"},
      {"rule r: aten.cat([x]) => x", "argument 'tensors' of %c is [%v, %v], not a list of 1 item"},
      {"rule r: aten.cat([aten.max.dim(x, _)[1], ..]) => x", "is not result 1 of aten.max.dim"},
      {"rule r: aten.mul.Scalar(x, 2) => x",
       "no node is aten.mul.Scalar. The graph has aten.mul.Tensor."},
      {"rule r: aten.tanh(x) => x where rank(x) == 2 and single_use(x)",
       "single_use(x) is false\n    x is %m : f32[s0, 64], with 2 uses"},
      {"rule r: aten.tanh(x) => x where (shape(x)[0] + 1) * 2 > 4",
       "(shape(x)[0] + 1) * 2 > 4 is unknown"},
      {"option least: int = 99\ndef wide(x) = rank(x) > 0 and shape(x)[1] > least\nrule r: "
       "aten.tanh(x) => x where wide(x)",
       "shape(x)[1] > least is false\n      shape(x)[1] is 64\n        shape(x) is [s0, 64]\n      "
       "least is 99"},
      // The right side would be a fault to evaluate.
      {"rule r: aten.add.Tensor(x, k, ..) => x where not (kind(k) == \"float\" or contiguous(k))",
       "kind(k) is \"float\""},
      {"rule r: aten.tanh(x) let n = shape(x)[5] where n > 0 => x", "this has no known value"},
      {"rule r: aten.tanh(x) for aten.sin(_) in users(x) => x",
       "comes from aten.tanh, not aten.sin"},
      {"rule r: aten.log(aten.exp(x)) => aten.alias(x)",
       "the engine refuses it: %z writes the storage of %c in between"},
      {"rule r: aten.t(x) => x", "the replacement of %t has the type f32[64, 32], not f32[32, 64]"},
      {"rule r: y @ aten.t(_) => y", "it matches, but changes nothing"},
      {"rule first: aten.neg(aten.neg(x)) => x\nrule r: aten.neg(aten.neg(x)) => aten.alias(x) "
       "where rank(x) > 0",
       "it matches in the input, but rule 'first'"},
      {"rule idle: aten.add.Tensor(x, ..) => aten.sin(x)\nthen\nrule thief: aten.neg(aten.neg(x)) "
       "=> x\n"
       "then\nrule r: aten.neg(aten.neg(x)) => x",
       "but rule 'thief'"},
      {"use simplify\nrule r: aten.neg(aten.neg(x)) => aten.alias(x)", "but rule 'cancel_neg'"},
      {"rule r: aten.sin(x) => aten.cos(x)\nthen\nrule later: aten.tanh(x) => aten.sin(x)",
       "it matches only after rule 'later'"},
      {"stage layout\nrule r once: p @ param(n) where n == \"bias\" => tag p odd",
       "n is \"fc.weight\""},
      {"rule r: aten.tanh(x) => aten.sin(x)", "fired 1 time, at %s"},
  }));
  CAPTURE(rules);
  CHECK_CONTAINS(answer(rules, {.rule = "r"}), told);
}

TEST_CASE("explain puts the nearest miss first, and --at picks another") {
  const std::string rules = "rule r: aten.neg(aten.neg(x)) => x where rank(x) == 3";
  const std::string all = answer(rules, {.rule = "r"});
  CHECK(all.find("at %nn, this condition is false") < all.find("at %n, argument 'self'"));
  CHECK(answer(rules, {"r", "n"}).find("%nn") == std::string::npos);
  CHECK_CONTAINS(answer(rules, {"r", "s"}), "the node is aten.tanh, not aten.neg");
}

TEST_CASE("explain names the rule that made a node, and the model's line") {
  const std::string gather = answer("use zero3", {.value = "w_all_gather"});
  CHECK_CONTAINS(gather, "made by rule 'shard'");
  CHECK_CONTAINS(gather, "source: model.py:7\n  module: fc\n");
  const std::string rules = "rule r: aten.add.Tensor(x, k, alpha=2) => aten.add.Tensor(x, 2 * k)";
  CHECK_CONTAINS(answer(rules, {.value = "a"}), "at %a, in firing 1\n  source: model.py:9");
  CHECK_CONTAINS(answer("use simplify", {.value = "n"}), "erased by rule 'cancel_neg'");
}

TEST_CASE("a replacement that an earlier edit made still takes the tags") {
  const std::string rules =
      "rule r once: y @ aten.t(x) => insert n = aten.permute(x, [1, 0]) before y"
      " tag n own replace y with n";
  CHECK_CONTAINS(rewritten(rules, kGraph).text,
                 R"(: f32[32, 64] {module="fc", own, source="model.py:7"})");
}

TEST_CASE("explain says when a rule never had its turn") {
  const auto set = load("stage capture\nrule r: aten.tanh(x) => aten.sin(x)");
  const auto told = [&set](const std::string& graph, const RewriteSettings& settings) {
    Module module = read(graph, set.get());
    return explain(module, *set, {.rule = "r"}, settings);
  };
  CHECK_CONTAINS(told(kGraph, {.max_firings = 0}), "stopped before its turn");
  CHECK_CONTAINS(told(kGraph, {.disabled = [](const Rule& /*rule*/) { return true; }}),
                 "is disabled");
  CHECK_CONTAINS(told("regraft 1\ngraph g(stage=step) {\nreturn\n}", {}),
                 "no graph is at that stage");
}

TEST_CASE("explain suggests a misspelt rule or value") {
  CHECK_CONTAINS(error_of([] { answer("use simplify", {.rule = "cancel_nge"}); }),
                 "did you mean 'cancel_neg'?");
  CHECK_CONTAINS(error_of([] { answer("use simplify", {.value = "nnn"}); }), "did you mean '%nn'?");
}

TEST_CASE("asking about any standard rule leaves the result as it would be") {
  const auto set = load("use zero3 use simplify");
  Module plain = read(kGraph, set.get());
  rewrite(plain, *set);
  for (const Rule& rule : set->rules) {
    Module module = read(kGraph, set.get());
    CHECK_CONTAINS(explain(module, *set, {.rule = rule.name}), rule.name);
    CHECK(print(module) == print(plain));
  }
}

}  // namespace regraft::impl::testing
