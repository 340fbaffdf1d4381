// The constructs beyond plain patterns, and the checks that come with them.
#include <thread>

#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::testing {
namespace {

std::string chain(std::initializer_list<std::string_view> ops) {
  std::string body = "%v0 = input : f32[2, 2]\n";
  std::size_t count = 0;
  for (const std::string_view op : ops) {
    body += concat("%v", count + 1, " = aten.", op, "(%v", count, ") : f32[2, 2]\n");
    ++count;
  }
  return graph_file(concat(body, "return %v", count));
}

std::string warnings_of(const std::string& rules) {
  return join(load(rules)->warnings, "\n", render);
}

}  // namespace

TEST_CASE("alternatives and optional operators") {
  const std::string rule =
      "rule r: aten.cos(aten.neg(x) | aten.abs(aten.clone?(x))) => aten.cos(x)";
  CHECK(rewritten(rule, chain({"neg", "cos"})).operators == "cos");
  CHECK(rewritten(rule, chain({"clone", "abs", "neg", "abs", "cos"})).operators == "cos");
  CHECK(rewritten(rule, chain({"clone", "cos"})).operators == "clone cos");
  CHECK(rewritten("rule r: aten.sin(x) | aten.cos(x) => aten.exp(x)", chain({"sin", "cos"}))
            .operators == "exp exp");
}

TEST_CASE("powers, roots, zip and fold") {
  const auto value_of = [](std::string_view expression) {
    const std::string text =
        rewritten(concat("rule r: y @ aten.exp(_) => tag y v = text(", expression, ")"),
                  chain({"exp"}))
            .text;
    const std::size_t start = text.find("v=\"") + 3;
    return text.substr(start, text.find('"', start) - start);
  };
  CHECK(value_of("[2 ** 3 ** 2, -2 ** 2, (-2) ** 2, 2 ** -1, 2 * 3 ** 2, 4.0 ** 0.5]") ==
        "[512, -4, 4, 0.5, 18, 2.0]");
  CHECK(value_of("[abs(-3), abs(-2.5), sqrt(9), sqrt(-1), symbol(\"n\") ** 2]") ==
        "[3, 2.5, 3.0, ?, n*n]");
  CHECK(value_of("[zip([1, 2, 3], [4, 5]), zip([1], [2], [3])]") ==
        "[[[1, 4], [2, 5]], [[1, 2, 3]]]");
  CHECK(value_of("fold(n=1, [10 * n + d for d in [2, 3, 4] if d != 3])") == "124");
  CHECK(value_of("[close(1, 1.0000001), close(1, 1.01), close(1, 1.01, 0.1)]") ==
        "[true, false, true]");
  CHECK(value_of("[f32[], i64[2, 1 + 2]@cuda:1]") == "[f32[], i64[2, 3]@cuda:1]");
  CHECK(value_of("[7.5 // 2, -7.5 // 2, -7.5 % 2, 1 // 0.1, 1.0 % 0]") ==
        "[3.0, -4.0, 0.5, 9.0, ?]");
  CHECK(
      value_of("[round(2.5), round(-3.5), round(inf), significant(0.3, 2), significant(-5, 2)]") ==
      "[2, -4, ?, 0.25, -4.0]");
  CHECK_CONTAINS(error_of([&] { value_of("significant(1.0, 0)"); }), "from 1 to 53 bits");
  CHECK_CONTAINS(error_of([&] { value_of("f32[len([1]) / 1]"); }), "a whole number for a size");
  CHECK(warnings_of("def f(x=2 ** -8) = x\nrule r: aten.mul.Tensor(x, near(1, 2 ** -8)) => x")
            .empty());
  CHECK_CONTAINS(error_of([&] { value_of("2 ** 64"); }), "does not fit in 64 bits");
  CHECK_CONTAINS(error_of([&] { value_of("[1][0, 1]"); }), "expected one index");
  CHECK_CONTAINS(error_of([&] { value_of("fold(0, [1])"); }), "fold(total=0,");
  CHECK(rewritten("rule r once: aten.exp(x) => fold(y=x, [aten.sin(y) for _ in range(2)])",
                  chain({"exp"}))
            .operators == "sin sin");
}

TEST_CASE("what looks like Python's but means something else is pointed out") {
  CHECK_CONTAINS(warnings_of("rule r: aten.exp(x) => x where x.dtype == f32"), "write dtype(x)");
  CHECK(warnings_of("rule r: aten.exp(x @ aten._to_copy(..)) => x where x.dtype == f32").empty());
  CHECK_CONTAINS(error_of([] { load("rule r: aten.gelu(x, approximate=“tanh”) => x"); }),
                 "my.rules:1:34");
}

TEST_CASE("a pattern matches a number within a tolerance") {
  const auto matches = [](std::string_view pattern, std::string_view number) {
    const std::string graph = graph_file(
        concat("%x = input : f32[2]\n%y = aten.mul.Tensor(%x, ", number, ") : f32[2]\nreturn %y"));
    return rewritten(concat("rule r: aten.mul.Tensor(x, ", pattern, ") => aten.neg(x)"), graph)
               .operators == "neg";
  };
  CHECK(matches("near(sqrt(0.5))", "0.7071067690849304"));
  CHECK(matches("near(1.0)", "1"));
  CHECK_FALSE(matches("near(sqrt(0.5))", "0.707"));
  CHECK(matches("near(sqrt(0.5), 1e-3)", "0.707"));
  CHECK_FALSE(matches("near(1.0)", "%x"));
  CHECK_FALSE(matches("near(1e308)", "inf"));
}

TEST_CASE("a named pattern has variables and conditions of its own") {
  const std::string rules = R"(
    pattern twice(x) = aten.neg(inner @ aten.neg(x)) where single_use(inner)
    rule r: aten.sin(twice(aten.abs(twice(inner)))) => aten.cos(inner))";
  CHECK(rewritten(rules, chain({"neg", "neg", "abs", "neg", "neg", "sin"})).operators == "cos");
  CHECK(rewritten(rules, chain({"neg", "abs", "neg", "neg", "sin"})).report.fired.empty());
}

TEST_CASE("several roots become disjoint slices of one result") {
  const Outcome outcome = rewritten(R"(
    rule fuse once: y @ aten.mm(x, a)
      let all = [n for n @ aten.mm(x, _) in users(x)] where len(all) > 1 and y == first(all)
      let weights = [w for aten.mm(_, w) in all]
      => let parts = aten.split_with_sizes(aten.mm(x, aten.cat(weights, 1)), [shape(w)[1] for w in weights], 1)
         for i in range(len(all)) { replace all[i] with parts[i] })",
                                    graph_file(R"(
    %x = input : f32[4, 2]
    %a = input : f32[2, 3]
    %b = input : f32[2, 5]
    %y = aten.mm(%x, %a) : f32[4, 3]
    %z = aten.mm(%x, %b) : f32[4, 5]
    return %y, %z)"));
  CHECK(outcome.operators == "cat mm split_with_sizes");
  CHECK_CONTAINS(outcome.text, "%y, %z = aten.split_with_sizes(");
}

TEST_CASE("a write to a disjoint slice is no obstacle") {
  const auto fires = [](std::string_view whole, std::string_view written) {
    return !rewritten("rule r: aten.neg(aten.neg(x)) => x",
                      graph_file(concat("%x = input : f32[4, 2]\n%row = input : f32[2]\n%whole = ",
                                        whole, R"( : f32[4, 2]
        %top = aten.slice.Tensor(%whole, 0, 0, 2) : f32[2, 2]
        %other = )",
                                        written, R"( : f32[2, 2]
        %a = aten.neg(%top) : f32[2, 2]
        %m = aten.zero_(%other) : f32[2, 2]
        %b = aten.neg(%a) : f32[2, 2]
        %y = aten.relu(%b) : f32[2, 2]
        return %y)")))
                .report.fired.empty();
  };
  CHECK(fires("aten.alias(%x)", "aten.slice.Tensor(%whole, 0, -2)"));
  CHECK_FALSE(fires("aten.alias(%x)", "aten.slice.Tensor(%whole, 0, 1, 3)"));
  CHECK_FALSE(fires("aten.alias(%x)", "aten.select.int(%whole, 1, 1)"));
  CHECK_FALSE(fires("aten.expand(%row, [4, 2])", "aten.slice.Tensor(%whole, 0, -2)"));
}

TEST_CASE("collectives do not depend on one rank's own sizes") {
  const std::string graph = graph_file(R"(
    %w = param "w" : f32[2]
    %x = input : f32[4]
    %y = aten.mul.Tensor(%x, 2) : f32[4]
    %a = comm.all_reduce(%w) : f32[2]
    %b = comm.all_reduce(%w, reduce="mean") : f32[2]
    %c = comm.wait(%a) : f32[2]
    %d = comm.wait(%b) : f32[2]
    return %c, %d, %y)");
  const auto moving = [&graph](std::string_view measured, std::string_view moved) {
    return rewritten(
               concat(
                   R"(rule r once: b @ comm.all_reduce(_w, reduce="mean") let a = previous(b) let y = previous(a)
                               where bytes()",
                   measured, ") < 1KiB => move ", moved),
               graph)
        .refusal;
  };
  CHECK(moving("_w", "b before a").empty());
  CHECK(moving("y", "a before y").empty());
  CHECK_CONTAINS(moving("y", "b before a"), "the size of %y, which may differ between ranks");
}

TEST_CASE("a computed symbolic size comes from a value that holds it") {
  const auto flatten = [](std::string_view size) {
    return rewritten("rule r: y @ aten.sin(x) => aten.ones(shape(y))",
                     graph_file(concat("%n = input : int<", size, ">\n%x = input : f32[s0, 2]\n",
                                       "%y = aten.sin(%x) : f32[s0, 2]\nreturn %y")));
  };
  CHECK_CONTAINS(flatten("s0").text, "%y = aten.ones([%n, 2]) : f32[s0, 2]");
  CHECK_CONTAINS(flatten("s1").refusal, "no earlier value holds the size s0");
}

TEST_CASE("rules run inside nested graphs, and can look into them") {
  const Outcome outcome = rewritten(R"(
    rule inside: aten.sin(x) => aten.cos(x)
    rule outside: c @ control.cond(_, body, ..) where "aten.cos" in operators(body) => tag c cosine)",
                                    R"(regraft 1
    graph body {
      %x = input : f32[2]
      %y = aten.sin(%x) : f32[2]
      return %y
    }
    graph main {
      %x = input : f32[2]
      %y = control.cond(true, @body, @body, [%x]) : f32[2]
      return %y
    })");
  CHECK_CONTAINS(outcome.text, "[%x]) : f32[2] {cosine}");
}

TEST_CASE("then starts a new fixpoint, and ensure checks the outcome") {
  const std::string rules =
      "rule to: aten.sin(x) => aten.cos(x) then rule back: aten.cos(x) => aten.sin(x)\n";
  CHECK(rewritten(rules + "ensure none_left: aten.cos(_) => false", chain({"sin", "cos"}))
            .operators == "sin sin");
  CHECK_CONTAINS(error_of([&] {
                   rewritten(rules + "ensure big: aten.sin(x) => numel(x) > 9", chain({"sin"}));
                 }),
                 "my.rules:2:28: error: 'big' does not hold at %v1");
}

TEST_CASE("sets say what they need and what they cannot stand beside") {
  const auto error = [](const std::string& a, const std::string& b) {
    return error_of([&] { load_files({{"a.rules", a}, {"b.rules", b}}, 2); });
  };
  CHECK(error("requires b, cache", "provides cache conflicts cache").empty());
  CHECK_CONTAINS(error("requires cache", ""),
                 "1:10: error: 'a' requires 'cache', which no given set provides");
  CHECK_CONTAINS(error("provides cache", "conflicts cache"),
                 "'b' conflicts with 'cache', which 'a' provides");
}

TEST_CASE("an ill-typed rule is refused while loading") {
  const auto [tail, message] = GENERATE(table<std::string, std::string>({
      {"=> x where rank(x)", "expected true or false, but this is a number"},
      {"=> x where shape(x) > 1", "but this is a list"},
      {"=> x where dtype(x) == \"f32\"", "this compares a type or a literal with a string"},
      {"=> x where first(x) == 1", "expected a list, but this is"},
      {"=> rank(x)", "expected a list or a value, but this is a number"},
      {"=> aten.view(x, rank(x))", "expected a list, but this is a number"},
      {"| aten.cos(y) => x", "'x' is not bound in every alternative"},
  }));
  CHECK_CONTAINS(error_of([&] { load("rule r: aten.sin(x) " + tail); }), message);
}

TEST_CASE("unused variables and hidden rules get warnings") {
  CHECK_CONTAINS(warnings_of("rule r: aten.mm(a, b) => a"), "1:20: warning: 'b' is never used");
  CHECK(warnings_of("rule r: aten.mm(a, _b) => a rule s: aten.sub.Tensor(a, a) => a").empty());
  CHECK_CONTAINS(warnings_of("# empty"), "holds no rule");
  const auto hides = [](std::string_view earlier, std::string_view later) {
    return warnings_of(concat("rule a: ", earlier, " => x rule b: ", later, " => x"))
               .find("hidden") != std::string::npos;
  };
  CHECK(hides("aten.neg(x)", "aten.neg(aten.sin(x))"));
  CHECK(hides("aten.add.Tensor(x, 1)", "aten.add.Tensor(1, aten.sin(x))"));
  CHECK_FALSE(hides("aten.neg(aten.sin(x))", "aten.neg(x)"));
  CHECK_FALSE(hides("aten.neg(x) where rank(x) == 1", "aten.neg(x)"));
  CHECK_FALSE(hides("aten.mm(x, x)", "aten.mm(x, _)"));
  CHECK_FALSE(hides("aten.add.Tensor(x, 1)", "aten.add.Tensor(x, 1, alpha=_)"));
}

TEST_CASE("a match that would never end is cut off") {
  const std::string rule =
      "rule r: aten.sin(x) for _a in range(9999) for _b in range(9999) where false => x";
  CHECK_CONTAINS(error_of([&] { rewritten(rule, chain({"sin"})); }), "too much work");
}

TEST_CASE("threads share one rule set") {
  const auto rules = load("use simplify");
  const std::string graph = chain({"sin", "t", "t", "neg", "neg", "alias", "cos"});
  std::vector<std::string> results(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (std::string& result : results) {
      threads.emplace_back([&] {
        Module module = read(graph, rules.get());
        rewrite(module, *rules);
        result = print(module);
      });
    }
  }
  CHECK(std::ranges::count(results, rewritten("use simplify", graph).text) == 4);
  CHECK_CONTAINS(results[0], "aten.cos(%v1)");
}

}  // namespace regraft::impl::testing
