// A host with a dialect of its own, for the tests of the public interfaces.
#pragma once

#include <functional>
#include <regraft/regraft.hpp>
#include <string>

#include "support/catch.hpp"

namespace hosting {

inline constexpr const char* kDialect = R"(
type num<BITS>
op toy.neg(num x) -> Any is pure gives type(x)
op toy.add(num a, num b, *, bool wrap=false) -> Any is pure, commutative
  where type(a) == type(b) gives type(a)
op toy.scale(num x, int by) -> Any is pure gives type(x)
op toy.split(num x) -> (Any, Any) is pure gives [type(x), type(x)]
op toy.mystery(num x) -> Any is pure
op toy.repeat(Graph body, num x) -> Any is pure gives type(x)
)";

inline regraft::RuleSet toy(const std::string& rules = "",
                            const std::map<std::string, regraft::NativeFunction>& functions = {}) {
  return regraft::RuleSet(
      {.sets = {"my.rules"},
       .texts = {{"toy.ops", kDialect}, {"my.rules", "use \"toy.ops\"\n" + rules}},
       .functions = functions,
       .standard_dialects = false});
}

inline regraft::Graph parse(const regraft::RuleSet& rules, const std::string& body) {
  return rules.parse("regraft 1\ngraph g {\n%x = input : num<8>\n" + body + "\n}\n");
}

/// The lines of the graph between its input and its end.
inline std::string lines(const regraft::Graph& graph) {
  std::string all;
  for (const regraft::Node& node : graph.nodes().subspan(1)) all += node.text() + "; ";
  return all;
}

inline regraft::Diagnostic failure(const std::function<void()>& action) {
  try {
    action();
  } catch (const regraft::Error& error) {
    return error.diagnostics().at(0);
  }
  return {"nothing was thrown"};
}

}  // namespace hosting
