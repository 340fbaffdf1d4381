// Live bytes and costs, the scans that rules read them in, and what may depend on them.
#include <random>

#include "edit/firing.hpp"
#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

/// Values of 400 bytes, but %wide has 800.
const char* const kChain = R"(
%x = input : f32[100]
%a = aten.sin(%x) : f32[100]
%view = aten.alias(%a) : f32[100]
%wide = aten.cat([%a, %a]) : f32[200]
%sum = aten.sum(%wide) : f32[]
%y = aten.mul.Tensor(%view, %sum) : f32[100]
return %y)";

/// What the expression gives at the root `n`, which is %wide.
std::string at_wide(std::string_view expression, const Options& options = {}) {
  const std::string text =
      rewritten(concat("rule r once: n @ aten.cat(..) => tag n said = text(", expression, ")"),
                graph_file(kChain), options)
          .text;
  const std::size_t start = text.find("said=\"");
  REQUIRE(start != std::string::npos);
  return text.substr(start + 6, text.find("\"}", start) - start - 6);
}

std::vector<std::int64_t> levels(Usage& usage) {
  std::vector<std::int64_t> all;
  for (const NodeId node : usage.graph().nodes()) {
    all.push_back(usage.peak(&Entry::all, node, node));
    all.push_back(usage.peak(&Entry::buffers, node, {}));
  }
  return all;
}

}  // namespace

TEST_CASE("storage is live from its definition to the last use of any view") {
  CHECK(at_wide("[live_bytes(m) for m before n]") == "[800, 800, 400]");
  CHECK(at_wide("[live_bytes(m) for m after previous(n)]") == "[1600, 1604, 1204, 800]");
  CHECK(at_wide("[peak_bytes(), peak_bytes(next(next(n))), peak_bytes(n, previous(n))]") ==
        "[1604, 1204, 1600]");
}

TEST_CASE("a cost follows from the dialect's formula and the hardware") {
  const Options slow{{"memory_bandwidth", "100"}};
  CHECK(at_wide("[cost(n), cost(previous(n)), cost(previous(previous(n)), n)]", slow) ==
        "[16.0, 0.0, 24.0]");
  const std::string own =
      "op my.op(Tensor x, int k) -> Tensor costs k * bytes(x) scratch moved\n"
      "rule r once: n @ my.op(..) => tag n said = [cost(n), live_bytes(n)]";
  CHECK_CONTAINS(
      rewritten(own, graph_file("%x = input : f32[2]\n%y = my.op(%x, 3) : f32[2]\nreturn %y")).text,
      "said=[24.0, 32]");
}

TEST_CASE("the analysis that follows the edits equals one made afresh") {
  const auto folder = standard_folder();
  const auto sets =
      GENERATE(std::vector<std::string>{"zero3", "schedule"},
               std::vector<std::string>{"zero1", "no_sync", "schedule"},
               std::vector<std::string>{"zero3", "mixed_precision", "schedule", "simplify"});
  const auto rules = load_rules({folder, sets, {{"world", "3"}, {"min_shard_bytes", "256"}}});
  Sources sources;
  Module module = read(std::string(sources.read(folder / "samples/step.graph")), rules.get());
  const Conditions conditions{.other_sizes = 7};
  const Oracle no_oracle;
  Workspaces kept(module, rules->formulas, no_oracle, conditions);
  Workspace& workspace = kept.all[0];
  Firing firing(workspace, [](const Rule&, NodeId, std::string_view) {});
  std::size_t firings = 0;
  levels(workspace.usage);
  const auto takes_all = [](double /*threshold*/) { return true; };
  for (const Pass& pass : rules->passes) {
    pass.run(workspace.graph, firing, {}, takes_all, [&](const Rule& rule, NodeId /*root*/) {
      Workspaces fresh(module, rules->formulas, no_oracle, conditions);
      CAPTURE(rule.name);
      REQUIRE(levels(workspace.usage) == levels(fresh.all[0].usage));
      return ++firings > 0;
    });
  }
  CHECK(firings > 20);
}

TEST_CASE("the tree's sums equal those of a plain walk") {
  std::string lines = "%x = input : f32[1]\n";
  for (int i = 0; i < 60; ++i) lines += concat("%v", i, " = aten.sin(%x) : f32[1]\n");
  Module module = read(graph_file(lines + "return"));
  Graph& graph = module.graphs[0];
  std::vector<NodeId> nodes(graph.nodes().begin(), graph.nodes().end());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  const auto any = [&] { return nodes[1 + (random() % 60)]; };
  std::map<NodeId, Level> booked;
  PrefixSumTree sums(graph);
  for (int turn = 0; turn < 500; ++turn) {
    const NodeId node = any();
    if (const NodeId place = any(); place != node && turn % 2 == 0) {
      sums.erase(node);
      graph.move(node, place);
    }
    const auto rise = static_cast<std::int64_t>(random() % 100);
    sums.set(node,
             {.all = booked[node] = {rise - static_cast<std::int64_t>(random() % 100), rise}});
    auto [first, last] = std::pair(any(), any());
    if (graph.precedes(last, first)) std::swap(first, last);
    Level expected;
    for (NodeId n = first; n != graph.next(last); n = graph.next(n))
      expected = expected + booked[n];
    const Level found = sums.over(first, last).all;
    REQUIRE(std::pair(found.change, found.peak) == std::pair(expected.change, expected.peak));
  }
}

TEST_CASE("a scan goes outwards from a node, and ends where its condition first fails") {
  CHECK(at_wide("[bytes(m) for m before n while not m is input()]") == "[400, 400]");
  CHECK(at_wide("[numel(m) for m after n if not m is return(_)]") == "[1, 100]");
  CHECK(at_wide("[k for k in [3, 4, 9, 1] while sum(taken) + k <= 8]") == "[3, 4]");
  CHECK(at_wide("[k for k in [3, 9, 4, 2] if k != 9 while len(taken) < 2]") == "[3, 4]");
  CHECK(at_wide("provable([k for k in [1, ?, 2] while k > 0] != [])") == "false");
}

TEST_CASE("sources and dependents stop at their bound") {
  CHECK(at_wide("[numel(m) for m in sources([next(n)], previous(n))]") == "[200, 1]");
  CHECK(at_wide("[numel(m) for m in sources([next(n)], previous(previous(n)))]") ==
        "[100, 200, 1]");
  CHECK(at_wide("[numel(m) for m in dependents([n], next(n))]") == "[200, 1]");
  CHECK(at_wide(R"([has_trait(m, "view") for m before n])") == "[true, false, false]");
  CHECK_CONTAINS(error_of([] { at_wide(R"(has_trait(n, "veiw"))"); }), "the name of a trait");
}

TEST_CASE("'order by' visits the lowest key first, and checks the later clauses then") {
  const std::string rule = R"(rule r once: n @ aten.sin(_) order by -numel(n)
    where sum([numel(m) for m before last(users(n)) if tagged(m, "chosen")]) + numel(n) <= 7 => tag n chosen)";
  const std::string text = rewritten(rule, graph_file(R"(
%x = input : f32[2]
%y = input : f32[4]
%z = input : f32[5]
%a = aten.sin(%x) : f32[2]
%b = aten.sin(%y) : f32[4]
%c = aten.sin(%z) : f32[5]
return %a, %b, %c)"))
                               .text;
  CHECK_CONTAINS(
      text, "f32[2] {chosen}\n  %b = aten.sin(%y) : f32[4]\n  %c = aten.sin(%z) : f32[5] {chosen}");
  CHECK_CONTAINS(error_of([] { load("rule r: n @ aten.sin(x) order by 1 => x"); }), "'once'");
}

TEST_CASE("a rank's own memory may move a wait, but decides nothing about a collective") {
  const std::string graph = graph_file(R"(
%w = param "w" : f32[4]
%v = param "v" : f32[4]
%a = comm.all_reduce(%w) : f32[4]
%a_done = comm.wait(%a) : f32[4]
%b = comm.all_reduce(%v, reduce="mean") : f32[4]
%b_done = comm.wait(%b) : f32[4]
return %a_done, %b_done)");
  const auto swap = [](std::string_view reading) {
    return concat(R"(rule r once: b @ comm.all_reduce(_, reduce="mean") where )", reading,
                  " >= 0 => move b before previous(previous(b))\n");
  };
  for (const char* own : {"live_bytes(b)", "peak_bytes()", "cost(b, next(b))"})
    CHECK_CONTAINS(rewritten(swap(own), graph).refusal, "may differ between ranks");
  for (const char* agreed : {"buffer_bytes()", "reserved_bytes()", "cost(b)"})
    CHECK(rewritten(swap(agreed), graph).report.fired.contains("r"));

  const std::string sink =
      "rule sink once: w @ comm.wait(comm.all_reduce(_)) where live_bytes(w) > 0 => move w before "
      "last(users(w))\n";
  const Outcome both = rewritten(
      sink +
          R"(rule r once: b @ comm.all_reduce(_, reduce="mean") where buffer_bytes() >= 0 => move b before previous(b))",
      graph);
  CHECK(both.report.fired.contains("sink"));
  CHECK_CONTAINS(both.refusal, "buffer_bytes");
}

}  // namespace regraft::impl::testing
