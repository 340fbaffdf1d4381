#include <string>

#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

/// A host for which only `detach` has no derivative.
std::vector<std::size_t> receivers(const Graph& graph, ValueId value) {
  const NodeId node = graph.definition(value);
  std::vector<std::size_t> all;
  if (graph.op(node).name == "aten.detach") return all;
  for ([[maybe_unused]] const UseId use : graph.operands(node)) all.push_back(all.size());
  return all;
}

/// Why the rule is refused, or "fired".
std::string outcome(const std::string& rule, const std::string& stage = "forward") {
  const auto rules = load("stage " + stage + "\nrule r once " + rule);
  Module module = read(graph_file(R"(
    %x = input : f32[2]
    %w = param "w" : f32[2]
    %data = input : f32[2]
    %s = aten.sin(%x) : f32[2]
    %a = aten.add.Tensor(%x, %s) : f32[2]
    %c = aten.cos(%w) : f32[2]
    %m = aten.div.Tensor(%a, %c) : f32[2]
    %d = aten.detach(%m) : f32[2]
    %n = aten.neg(%d) : f32[2]
    %e = aten.exp(%data) : f32[2]
    %r = aten.relu(%e) : f32[2]
    %filled = aten.abs(%data) : f32[2]
    %view = aten.alias(%filled) : f32[2]
    %written = aten.copy_(%view, %w) : f32[2]
    %t = aten.tanh(%filled) : f32[2]
    return %m, %n, %r, %t)"),
                       rules.get());
  const Report report =
      rewrite(module, *rules, {.differentiation = Differentiation{{"x", "w"}, receivers}});
  if (!report.refusals.empty()) return report.refusals[0].message;
  return report.fired.empty() ? "idle" : "fired";
}

}  // namespace

TEST_CASE("a firing before differentiation keeps the paths of gradients") {
  const auto [rule, expected] = GENERATE(table<std::string, std::string>({
      {": aten.sin(x) => aten.sin(aten.detach(x))", "gradient of %s would no longer reach %x"},
      {": y @ aten.cos(_) => insert z = aten.detach(y) after y replace y with z",
       "no longer reach %c"},
      {": aten.div.Tensor(a, _) => aten.clone(a)", "would no longer reach %w"},
      // %x still gets a gradient, but not all of it.
      {": aten.add.Tensor(a, b) => aten.add.Tensor(a, aten.detach(b))", "no longer reach %s"},
      {": aten.add.Tensor(a, b @ aten.sin(_)) => aten.add.Tensor(aten.detach(a), b)",
       "no longer reach %x"},
      {": aten.tanh(x) => aten.tanh(aten.detach(x))", "would no longer reach %filled"},
      {": aten.detach(x) => x", "gradient of %d would come to reach %m"},
      {": y @ aten.cos(w) => redirect uses(y) to aten.cos(aten.detach(w))", "no longer reach %w"},
  }));
  CHECK_CONTAINS(outcome(rule), expected);
  CHECK(outcome("changes gradients" + rule) == "fired");
  CHECK(outcome(rule, "step") == "fired");
}

TEST_CASE("a firing may take another way, and may cut where no gradient goes") {
  const std::string rule = GENERATE(
      ": aten.add.Tensor(x, aten.sin(x)) => aten.silu(x)",
      ": aten.add.Tensor(x, s @ aten.sin(x)) => aten.silu(s)",
      ": aten.div.Tensor(a, b) => aten.div.Tensor(a, aten.cos(arguments(b)[0]))",
      ": aten.sin(x) => aten.sin(aten.sub.Tensor(x, aten.detach(x)))",
      ": aten.relu(x) => aten.relu(aten.detach(x))", ": aten.neg(x) => aten.neg(aten.detach(x))",
      ": y @ aten.cos(w) => aten.split_with_sizes(aten.cos(aten.cat([w, previous(y)])), [2, "
      "2])[0]");
  CHECK(outcome(rule) == "fired");
}

}  // namespace regraft::impl::testing
