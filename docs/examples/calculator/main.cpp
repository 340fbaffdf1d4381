// An optimizing compiler from a calculator's language to C, with regraft as its middle end.
//
//   calculator calc.rules sample.calc > sample.c
#include <algorithm>
#include <bit>
#include <boost/graph/topological_sort.hpp>
#include <fstream>
#include <iostream>
#include <regraft/boost_graph.hpp>

#include "parser.hpp"

namespace {

using regraft::Term;
using Arguments = std::span<const Term>;

std::uint32_t word(const Term& number) { return static_cast<std::uint32_t>(number.as_int()); }

Term compute(Arguments given) {
  const std::string op = given[0].as_string();
  const std::uint32_t a = word(given[1]), b = word(given[2]);
  if (op == "calc.shl") return a << b;
  return op == "calc.add" ? a + b : op == "calc.sub" ? a - b : a * b;
}

regraft::RuleSet load(const std::string& path) {
  regraft::RuleSources sources{.sets = {path}, .standard_dialects = false};
  sources.functions = {
      {"compute", {3, compute}},
      {"is_power_of_two", {1, [](Arguments n) { return std::has_single_bit(word(n[0])); }}},
      {"log2", {1, [](Arguments n) { return std::countr_zero(word(n[0])); }}}};
  return regraft::RuleSet(sources);
}

/// The most nodes that depend on each other in a row.
std::size_t depth(const regraft::Graph& graph) {
  std::vector<std::size_t> users_first, depths(num_vertices(graph), 1);
  boost::topological_sort(graph, std::back_inserter(users_first));
  for (const std::size_t at : users_first) {
    for (const regraft::Edge& edge : graph.edges_from(at))
      depths[at] = std::max(depths[at], depths[edge.target] + 1);
  }
  return std::ranges::max(depths);
}

std::string c_statement(const regraft::Node& node) {
  static const std::map<std::string, std::string> kSigns{
      {"calc.add", " + "}, {"calc.sub", " - "}, {"calc.mul", " * "}, {"calc.shl", " << "}};
  const std::string op = node.op();
  const auto operand = [&node](std::size_t i) { return node.arguments()[i].as_value().name(); };
  if (op == "return") return "return 0;";
  if (op == "calc.print") return R"(printf("%u\n", )" + operand(0) + ");";
  const std::string name = node.results()[0].name();
  const std::string start = "unsigned " + name;
  if (op == "calc.read") return start + R"(; if (scanf("%u", &)" + name + ") != 1) return 1;";
  if (op == "calc.number") return start + " = " + node.arguments()[0].text() + "u;";
  return start + " = " + operand(0) + kSigns.at(op) + operand(1) + ";";
}

void compile(const std::string& rules_path, const std::string& path) {
  const regraft::RuleSet rules = load(rules_path);
  std::ifstream source(path);
  if (!source) throw regraft::Error({.message = "cannot read the file", .file = path});
  const regraft::Graph before = parse(source, path, rules);
  const auto remark = [](const regraft::Firing& firing) {
    std::cout << "// line " << firing.matched[0].tags()["line"].text() << ": " << firing.rule
              << "\n";
  };
  const regraft::Graph after = rules.rewrite(before, {.on_firing = remark}).graph;
  std::cout << "// depth " << depth(before) << " -> " << depth(after) << "\n";
  std::cout << "#include <stdio.h>\nint main(void) {\n";
  for (const regraft::Node& node : after.nodes()) std::cout << "  " << c_statement(node) << "\n";
  std::cout << "}\n";
}

}  // namespace

int main(int count, char** words) try {
  if (count != 3) throw regraft::Error({.message = "usage: calculator RULES PROGRAM"});
  compile(words[1], words[2]);
  return 0;
} catch (const regraft::Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
