#include <atomic>
#include <boost/graph/breadth_first_search.hpp>
#include <boost/graph/graph_concepts.hpp>
#include <boost/graph/reverse_graph.hpp>
#include <boost/graph/strong_components.hpp>
#include <regraft/boost_graph.hpp>
#include <thread>

#include "api/hosting.hpp"

using namespace hosting;
using namespace regraft;
using Arguments = std::span<const Term>;

namespace {

const std::string kCancel = "rule cancel: toy.neg(toy.neg(x)) => x\n";
const std::string kTwice =
    "%a = toy.neg(%x) : num<8> {id=1}\n%b = toy.neg(%a) : num<8> {id=2}\nreturn %b";

}  // namespace

TEST_CASE("rewriting gives a new graph and leaves the old one") {
  const RuleSet rules = toy(kCancel);
  const Graph before = parse(rules, kTwice);
  const Rewritten result = rules.rewrite(before);
  CHECK(lines(result.graph) == "return %x; ");
  CHECK(result.fired == std::map<std::string, std::size_t>{{"cancel", 1}});
  CHECK(before.nodes().size() == 4);
}

TEST_CASE("a graph goes from one rule set to another, and its parts outlive both") {
  const Node node = toy(kCancel).rewrite(parse(toy(), kTwice)).graph.nodes().back();
  CHECK(node.arguments()[0].items()[0].as_value().type().text() == "num<8>");
}

TEST_CASE("mistakes come as data") {
  const Diagnostic found = failure([] { toy("rule r: toy.ngg(x) => x"); });
  CHECK(std::tie(found.file, found.line, found.column, found.length) ==
        std::tuple("my.rules", 2, 9, 7));
  CHECK_CONTAINS(found.hint, "toy.neg");
  CHECK(toy("rule r: toy.add(x, y) => x").warnings().at(0).severity == Severity::warning);
  CHECK(failure([] { parse(toy(), "return %y"); }).line == 4);
  CHECK(failure([] { toy().read("/no/such.graph"); }).file == "/no/such.graph");
  CHECK_CONTAINS(failure([] { toy("rule r: aten.neg(x) => x"); }).message, "aten.neg");
}

TEST_CASE("what the host gives in vain is a warning") {
  const RuleSet unnamed({.texts = {{"a.rules", "rule"}}, .standard_dialects = false});
  CHECK(unnamed.warnings().at(0).message == "the text 'a.rules' is not loaded");
  const RuleSet hidden = toy("def f(x) = x", {{"f", {1, [](Arguments) { return true; }}}});
  CHECK(hidden.warnings().at(0).message == "this hides the host's function 'f'");
  CHECK(toy(kCancel).warnings().empty());
}

TEST_CASE("without the standard dialects, there is no standard set and no phase") {
  const auto load = [] { return RuleSet({.sets = {"zero3"}, .standard_dialects = false}); };
  CHECK(failure(load).message == "the standard set 'zero3' needs the standard dialects");
  CHECK_CONTAINS(failure([] { toy("stage step, late\n" + kCancel); }).hint, "'phases ");
  const RuleSet rules = toy("phases default, late\nstage step, late\n" + kCancel +
                            "stage step\nrule drop: toy.neg(x) => x");
  CHECK(rules.rewrite(parse(rules, kTwice)).fired.at("drop") == 2);
}

TEST_CASE("an observer sees each firing with its origin") {
  const RuleSet rules = toy("\nrule merge: toy.neg(toy.neg(x)) => toy.scale(x, 1)");
  std::vector<Firing> seen;
  rules.rewrite(parse(rules, kTwice), {[&](const Firing& firing) { seen.push_back(firing); }});
  REQUIRE(seen.size() == 1);
  const Firing& firing = seen[0];
  CHECK(std::tie(firing.rule, firing.file, firing.line) == std::tuple("merge", "my.rules", 3));
  CHECK(firing.matched.at(0).tags()["id"] == 2);
  CHECK(firing.matched.at(1).tags()["id"] == 1);
  CHECK(firing.made.at(0).text() == "%b = toy.scale(%x, 1) : num<8>");
  CHECK(firing.made.at(0).tags()["id"] == 2);
  CHECK(firing.changed.at(0).op() == "return");
  CHECK(firing.erased.size() == 2);
}

TEST_CASE("native functions decide, compute and infer types") {
  const RuleSet rules = toy(
      R"(op toy.widen(num x) -> Any is pure gives wider(type(x))
         op toy.narrow(num x) -> num<8> is pure
         rule r: y @ toy.scale(x, n) where is_odd(n) => toy.narrow(toy.widen(toy.scale(x, more(y)))))",
      {{"is_odd", {1, [](Arguments a) { return a[0].as_int() % 2 == 1; }}},
       {"more", {1, [](Arguments a) { return a[0].as_node().arguments()[1].as_int() + 1; }}},
       {"wider", {1, [](Arguments a) {
                    return Term::parse("num<" + std::to_string(2 * a[0].items()[0].as_int()) + ">");
                  }}}});
  const Graph after =
      rules.rewrite(parse(rules, "%y = toy.scale(%x, 3) : num<8>\nreturn %y")).graph;
  CHECK_CONTAINS(lines(after), "toy.scale(%x, 4)");
  CHECK(after.nodes()[2].results()[0].type() == Term::parse("num<16>"));
}

TEST_CASE("a native function's failure names the call") {
  Value stranger = parse(toy(), "return %x").nodes()[0].results()[0];
  const auto run = [](const std::function<Term(Arguments)>& code) {
    const RuleSet rules = toy("rule r: toy.neg(x) => f(x)", {{"f", {1, code}}});
    rules.rewrite(parse(rules, kTwice));
  };
  const Diagnostic found = failure([&] { run([](Arguments a) { return a[0].as_int(); }); });
  CHECK(found.message == "'f' failed: expected an integer, but got %x");
  CHECK(found.line == 2);
  CHECK_CONTAINS(failure([&] { run([&](Arguments) { return stranger; }); }).message,
                 "another graph");
  CHECK_CONTAINS(failure([&] { run([](Arguments) { return Term::parse("@b"); }); }).message, "'b'");
  CHECK_THROWS_AS(run([](Arguments) -> Term { throw std::domain_error("mine"); }),
                  std::domain_error);
  CHECK_CONTAINS(failure([] { toy("", {{"f", {}}}); }).message, "no code");
}

TEST_CASE("a native function is not asked about the unknown") {
  const RuleSet rules = toy("rule r: toy.neg(x) where f(parameters(x)[5]) => x",
                            {{"f", {1, [](Arguments) { return true; }}}});
  CHECK(rules.rewrite(parse(rules, kTwice)).fired.empty());
}

TEST_CASE("rewriting can be cancelled while nothing fires, and in a rehearsal") {
  const std::string condition = GENERATE("false", "effort() > 2");
  const RuleSet rules = toy("rule r: toy.neg(x) where " + condition + " => x");
  int asked = 0;
  CHECK_THROWS_AS(rules.rewrite(parse(rules, kTwice), {.cancelled = [&] { return ++asked == 2; }}),
                  Cancelled);
  CHECK(asked == 2);
}

TEST_CASE("Boost.Graph's algorithms work on a graph") {
  BOOST_CONCEPT_ASSERT((boost::BidirectionalGraphConcept<Graph>));
  BOOST_CONCEPT_ASSERT((boost::VertexAndEdgeListGraphConcept<Graph>));
  BOOST_CONCEPT_ASSERT((boost::AdjacencyGraphConcept<Graph>));
  const RuleSet rules = toy(kCancel);
  const std::string body = kTwice.substr(0, kTwice.find("return")) +
                           "%c = toy.add(%b, %x) : num<8>\n%d = toy.neg(%c) : num<8>\nreturn %d";
  const Graph graph = rules.rewrite(parse(rules, body)).graph;
  CHECK(std::ranges::equal(graph.edges_from(0), std::vector<Edge>{{0, 1, 0}, {0, 1, 1}}));
  std::vector<int> found(num_vertices(graph));
  const auto by_vertex =
      boost::make_iterator_property_map(found.begin(), get(boost::vertex_index, graph));
  CHECK(boost::strong_components(graph, by_vertex) == 4);
  std::ranges::fill(found, 0);
  const auto distances = boost::record_distances(by_vertex, boost::on_tree_edge());
  boost::breadth_first_search(boost::make_reverse_graph(graph),
                              graph.position(graph.nodes().back()),
                              boost::visitor(boost::make_bfs_visitor(distances)));
  CHECK(found == std::vector{3, 2, 1, 0});
  CHECK_CONTAINS(failure([&] { graph.edges_into(4); }).message, "position 4");
}

TEST_CASE("eight threads share one rule set") {
  std::atomic<int> calls = 0;
  const RuleSet rules(
      {.sets = {"simplify", "zero3", "schedule", "recompute", "mine"},
       .texts = {{"mine", "rule mark once: y @ aten.mm(..) where f(y) => tag y seen"}},
       .options = {{"world", "4"}, {"min_shard_bytes", "0"}, {"memory_budget", "min"}},
       .functions = {{"f", {1, [&calls](Arguments) { return ++calls > 0; }}}}});
  const auto path = std::filesystem::path(REGRAFT_SOURCE) / "rules/samples/models/llama.graph";
  const Graph shared = rules.read(path);
  std::vector<std::string> texts(8);
  std::vector<std::thread> threads;
  threads.reserve(texts.size());
  for (std::string& text : texts) {
    threads.emplace_back([&] {
      const Graph own = rules.parse(shared.text());
      const Graph& graph = (&text - texts.data()) % 2 == 0 ? own : shared;
      const auto observe = [&](const Firing& firing) {
        text = shared.nodes()[0].op() + firing.rule;
      };
      text = rules.rewrite(graph, {observe}).graph.text();
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(texts == std::vector(8, rules.rewrite(shared).graph.text()));
  CHECK_CONTAINS(texts[0], "comm.all_gather");
  CHECK_CONTAINS(texts[0], "seen");
}
