#include "api/hosting.hpp"

using namespace hosting;
using namespace regraft;

namespace {

Term byte() { return Term::parse("num<8>"); }

}  // namespace

TEST_CASE("a built graph reads back from its text") {
  const RuleSet rules = toy();
  Builder builder(rules, "body");
  builder.output({builder.call("toy.neg", {builder.input(byte(), "x")})});
  builder.next_graph("main");
  const Value w = builder.call("param", {"w \"é\"\n"}, {.types = std::vector{byte()}, .name = "w"});
  const auto halves = builder.add("toy.split", {w}, {.name = "h", .tags = {{"id", 7}}}).results();
  const Value sum = builder.call("toy.add", {halves[0], halves[1]}, {.named = {{"wrap", true}}});
  builder.output({builder.call("toy.repeat", {Term::parse("@body"), sum})});
  builder.add("backward", {});
  builder.add("grad", {w, builder.input(byte(), "w")});
  const Graph graph = builder.finish();

  CHECK_CONTAINS(graph.text(),
                 "%h, %h_2 = toy.split(%w) : num<8>, num<8> {id=7}\n"
                 "  %h_add = toy.add(%h, %h_2, wrap=true) : num<8>\n");
  CHECK_CONTAINS(graph.text(), "grad %w = %w_2");
  CHECK(graph.file().at(0).name() == "body");
  CHECK(rules.parse(graph.text()).text() == graph.text());
  CHECK(RuleSet({.standard_dialects = false}).parse(graph.text()).text() == graph.text());
  CHECK_CONTAINS(failure([&] { builder.finish(); }).message, "has finished");
}

TEST_CASE("a call that the builder refuses changes nothing") {
  const RuleSet rules = toy();
  Builder builder(rules), other(rules);
  const Value x = builder.input(byte(), "x"), wide = builder.input(Term::parse("num<9>"), "wide");
  const auto refused = [&](const std::string& op, const std::vector<Term>& arguments,
                           const NodeOptions& options = {}) {
    return failure([&] { builder.call(op, arguments, options); }).message;
  };
  CHECK_CONTAINS(refused("toy.ngg", {x}), "toy.ngg");
  CHECK_CONTAINS(refused("toy.neg", {x, x}), "toy.neg");
  CHECK_CONTAINS(refused("toy.neg", {1}), "takes num, not 1");
  CHECK_CONTAINS(refused("toy.neg", {1}, {.types = std::vector{byte()}}), "takes num, not 1");
  CHECK_CONTAINS(refused("toy.neg", {x}, {.types = std::vector{Term(3)}}), "3 is not a type");
  CHECK_CONTAINS(refused("toy.neg", {x}, {.types = std::vector<Term>()}), "gives 1 result");
  CHECK_CONTAINS(refused("toy.add", {x, wide}), "does not accept");
  CHECK_CONTAINS(refused("toy.mystery", {x}), "nothing tells the type");
  CHECK_CONTAINS(refused("toy.split", {x}), "exactly one result");
  CHECK_CONTAINS(refused("toy.neg", {other.input(byte())}), "another graph");
  CHECK_CONTAINS(refused("toy.repeat", {Term::parse("@main"), x}), "no graph named");
  CHECK_CONTAINS(refused("toy.neg", {x}, {.name = "a b"}), "name of a value");
  CHECK_CONTAINS(refused("toy.neg", {x}, {.tags = {{"a=1, b", 1}}}), "name of a tag");
  CHECK_CONTAINS(refused("toy.neg", {x}, {.tags = {{"a", x}}}), "holds literals");
  CHECK_CONTAINS(failure([&] { builder.add("grad", {1, 2}); }).message, "two values");
  CHECK_CONTAINS(failure([&] { builder.finish(); }).message, "no 'return'");
  builder.output({x});
  CHECK_CONTAINS(failure([&] { builder.next_graph("main"); }).message, "already");
  CHECK_CONTAINS(failure([&] { builder.next_graph("1st"); }).message, "name of a graph");
  CHECK(lines(builder.finish()) == "%wide = input : num<9>; return %x; ");
}

TEST_CASE("terms keep what they are given, or refuse it") {
  using enum Term::Kind;
  const Term all = Term::list({{}, true, 1, 1.5, "s", Term::parse("f32[2, s0]"), Term::parse("?")});
  CHECK(all.text() == R"([none, true, 1, 1.5, "s", f32[2, s0], ?])");
  CHECK(Term::parse(all.text()) == all);
  std::vector<Term::Kind> kinds;
  for (const Term& item : all.items()) kinds.push_back(item.kind());
  CHECK(kinds == std::vector{none, boolean, integer, real, string, tensor_type, unknown});
  CHECK(all.items()[5].items()[1].kind() == size);
  CHECK(Term(1) != Term(1.0));
  CHECK_THROWS_AS(Term(std::uint64_t{1} << 63), Error);
  CHECK_THROWS_AS(Term("\xff"), Error);
  CHECK(failure([] { Term::parse("num<8"); }).column == 6);
  Term deep;
  const auto nest = [&deep] {
    for (int i = 0; i < 1000; ++i) deep = Term::list({deep});
  };
  CHECK_CONTAINS(failure(nest).message, "nest at most");
  CHECK(Term::parse(deep.text()) == deep);
}
