// Holds the engine's index, steps and worklist against a matcher that is too simple to be wrong.
#include <algorithm>
#include <array>
#include <map>
#include <random>

#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

struct Shape {
  std::string_view op;
  std::size_t arity;
  bool commutes;
};
constexpr std::array kShapes = std::to_array<Shape>({
    {"aten.neg", 1, false},
    {"aten.sin", 1, false},
    {"aten.mul.Tensor", 2, true},
    {"aten.mm", 2, false},
});

/// A variable, a call, or with neither a choice among its parts.
struct Pattern {
  std::string variable = {};
  const Shape* shape = nullptr;
  std::vector<Pattern> parts = {};

  std::string text() const {
    if (shape != nullptr) return concat(shape->op, "(", join(parts, ", ", &Pattern::text), ")");
    return variable.empty() ? concat("(", join(parts, " | ", &Pattern::text), ")") : variable;
  }
};

using Bindings = std::map<std::string, ValueId>;

/// Every way in which the pattern matches.
std::vector<Bindings> match(const Graph& graph, const Pattern& pattern, ValueId value,
                            Bindings bound) {
  if (!pattern.variable.empty()) {
    const bool agrees = bound.emplace(pattern.variable, value).first->second == value;
    return std::vector(agrees ? 1 : 0, bound);
  }
  std::vector<Bindings> ways;
  const auto add = [&](const Pattern& part, ValueId operand, const Bindings& start) {
    std::ranges::copy(match(graph, part, operand, start), std::back_inserter(ways));
  };
  if (pattern.shape == nullptr) {
    for (const Pattern& part : pattern.parts) add(part, value, bound);
    return ways;
  }
  const NodeId node = graph.definition(value);
  if (graph.op(node).name != pattern.shape->op) return ways;
  const auto operand = [&](std::size_t i) { return graph.argument(node, i).as<ValueId>(); };
  if (pattern.shape->arity == 1) return match(graph, pattern.parts[0], operand(0), bound);
  for (std::size_t swap = 0; swap <= (pattern.shape->commutes ? 1 : 0); ++swap) {
    for (const Bindings& left : match(graph, pattern.parts[0], operand(swap), bound)) {
      add(pattern.parts[1], operand(1 - swap), left);
    }
  }
  return ways;
}

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}
  std::size_t below(std::size_t count) { return random_() % count; }

  Pattern call(int depth) {
    Pattern made{.shape = &kShapes.at(below(kShapes.size()))};
    while (made.parts.size() < made.shape->arity) {
      made.parts.push_back(depth > 1 && below(3) > 0 ? call(depth - 1)
                                                     : Pattern{below(2) == 0 ? "_a" : "_b"});
    }
    if (below(5) > 0) return made;
    Pattern other = made;  // the same variables under the other operator of this arity
    other.shape = &kShapes.at(static_cast<std::size_t>(made.shape - kShapes.data()) ^ 1U);
    return {.parts = {made, other}};
  }

  std::string graph() {
    std::string body = "%v0 = input : f32[2, 2]\n";
    for (std::size_t i = 1; i <= 80; ++i) {
      const Shape& shape = kShapes.at(below(kShapes.size()));
      std::vector<std::string> operands(shape.arity);
      for (std::string& operand : operands)
        operand = concat("%v", i - 1 - below(std::min<std::size_t>(i, 3)));
      body += concat("%v", i, " = ", shape.op, "(", join(operands), ") : f32[2, 2]\n");
    }
    return graph_file(body + "%y = aten.cos(%v80) : f32[2, 2]\nreturn %y");
  }

 private:
  std::mt19937 random_;
};

/// Calls `visit` with each node and each pattern's index, and whether the reference matches there.
void compare(const Module& module, const std::vector<Pattern>& patterns, const auto& visit) {
  const Graph& graph = module.graphs[0];
  for (const NodeId node : graph.nodes()) {
    for (std::size_t i = 0; i < patterns.size() && graph.result_count(node) == 1; ++i) {
      visit(graph.tags(node), i, !match(graph, patterns[i], graph.result(node), {}).empty());
    }
  }
}

}  // namespace

TEST_CASE("rules match exactly where the reference does") {
  Dice dice(1);
  std::vector<Pattern> patterns;
  std::string text;
  while (patterns.size() < 150) {
    text += concat("rule r", patterns.size(), ": n @ ");
    text += concat(patterns.emplace_back(dice.call(3)).text(), " => tag n r");
    text += concat(patterns.size() - 1, "\n");
  }
  const auto rules = load(text);
  std::size_t matches = 0;
  for (int round = 0; round < 10; ++round) {
    Module module = read(dice.graph(), rules.get());
    rewrite(module, *rules);
    compare(module, patterns, [&](const Tags& tags, std::size_t i, bool expected) {
      matches += expected ? 1 : 0;
      if (tags.get(concat("r", i)).is<None>() == expected)
        FAIL(patterns[i].text() << " in round " << round);
    });
  }
  CHECK(matches > 1000);
}

TEST_CASE("no match is left at the fixpoint") {
  Dice dice(GENERATE(1U, 2U, 3U, 4U, 5U, 6U));
  std::vector<Pattern> patterns;
  std::string text;
  while (patterns.size() < 12) {
    const Pattern pattern = dice.call(3);
    if (std::ranges::count(pattern.text(), '.') < 3 ||
        pattern.text().find("_a") == std::string::npos)
      continue;
    text += concat("rule r", patterns.size(), ": ", pattern.text(), " => _a\n");
    patterns.push_back(pattern);
  }
  const auto rules = load(text);
  std::size_t fired = 0;
  for (int round = 0; round < 10; ++round) {
    Module module = read(dice.graph(), rules.get());
    fired += rewrite(module, *rules).fired.size();
    compare(module, patterns, [&](const Tags& /*tags*/, std::size_t i, bool left) {
      if (left) FAIL(patterns[i].text() << " in round " << round);
    });
  }
  CHECK(fired > 0);
}

}  // namespace regraft::impl::testing
