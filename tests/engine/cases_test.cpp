// The reader of `.cases` files, and what must hold for every golden case of the project.
#include <algorithm>
#include <numeric>
#include <random>

#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"
#include "syntax/graph_printer.hpp"
#include "tools/case_file.hpp"

namespace regraft::impl::testing {
namespace {

/// Calls `check` with the rules, the input and the result of each case that has one.
void for_each_golden_case(
    const std::function<void(const RuleSet&, const std::string&, const std::string&)>& check) {
  using Choice = std::pair<std::vector<std::string>, Options>;
  static std::map<Choice, std::shared_ptr<const RuleSet>> loaded;
  std::size_t count = 0;
  for (const auto& path : files_below(standard_folder() / "../tests/golden", ".cases")) {
    CaseFile file(path);
    for (const Case& given : file.cases()) {
      if (given.expectation.kind == Section::Kind::error) continue;
      LoadRequest request{standard_folder(), file.sets(given), given.options};
      auto& rules = loaded[{request.sets, request.options}];
      if (!rules) rules = load_rules(request);
      const std::string input(file.content(given.input));
      Module module = read(input, rules.get());
      rewrite(module, *rules);
      CAPTURE(given.name);
      check(*rules, input, print(module));
      ++count;
    }
  }
  CHECK(count > 100);
}

std::string apply_rules(const RuleSet& rules, const std::string& text,
                        const RewriteSettings& settings = {}) {
  Module module = read(text, &rules);
  rewrite(module, rules, settings);
  return print(module);
}

/// All numbers below a small `count`, and a few below a large one, as each costs a whole rewrite.
std::vector<std::size_t> some_below(std::size_t count) {
  std::vector<std::size_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::shuffle(numbers, std::mt19937(count));
  numbers.resize(std::min(count, 2 + 100 / (count + 1)));
  return numbers;
}

}  // namespace

TEST_CASE("a mistake in a file of cases is refused with its place and cause") {
  const auto [text, message] = GENERATE(table<std::string, std::string>({
      {"rules: a", "1:1: error: a file of cases starts with 'regraft 1'"},
      {"regraft 2", "this file has format 2"},
      {"regraft 1", "this file holds no case"},
      {"regraft 1\n===", "2:1: error: this case has no name"},
      {"regraft 1\n=== a\n=== a", "3:5: error: this file already has a case"},
      {"regraft 1\n=== a\nrules: b", "this case has no input"},
      {"regraft 1\n=== a\n--- input x", "this case has no rules"},
      {"regraft 1\n=== a\nfire: r", "3:1: error: expected a setting"},
      {"regraft 1\n=== a\nfires:", "expected ':' and a value"},
      {"regraft 1\n=== a\nfires: a,,b", "3:10: error: expected a name"},
      {"regraft 1\n=== a\noption: world", "write NAME=VALUE"},
      {"regraft 1\n=== a\n--- output", "unknown section"},
      {"regraft 1\n--- expected", "this belongs in a case"},
      {"regraft 1\n=== a\n--- input x\n--- input y", "already has an input"},
      {"regraft 1\n=== a\n--- unchanged\n--- error", "already has an expectation"},
      {"regraft 1\n=== a\n--- input x\nfires: r", "4:1: error: nothing may follow '--- input x'"},
  }));
  Sources sources;
  const Where source = sources.add("a.cases", text);
  try {
    read_cases(source);
    FAIL("accepted: " << text);
  } catch (const Fault& fault) {
    CHECK_CONTAINS(render(sources.diagnose(fault)), message);
  }
}

TEST_CASE("the rules have nothing more to do on a golden result") {
  for_each_golden_case(
      [](const RuleSet& rules, const std::string& /*input*/, const std::string& result) {
        CHECK(apply_rules(rules, result) == result);
      });
}

TEST_CASE("an unrelated node anywhere in a golden input adds only its own line to the result") {
  const std::string extra = "  %unrelated = aten.ones([3]) : f32[3]\n";
  for_each_golden_case(
      [&extra](const RuleSet& rules, const std::string& input, const std::string& result) {
        std::vector<Where> lines = split_lines(input);
        std::erase_if(lines, [](Where line) { return !line.starts_with("  "); });
        for (const std::size_t index : some_below(lines.size())) {
          const Where line = lines[index];
          std::string changed =
              apply_rules(rules, std::string(input).insert(
                                     static_cast<std::size_t>(line.data() - input.data()), extra));
          const std::size_t at = changed.find(extra);
          REQUIRE(at != std::string::npos);
          CHECK(changed.erase(at, extra.size()) == result);
        }
      });
}

TEST_CASE("stopping after N firings gives the graph that a watcher saw then") {
  for_each_golden_case(
      [](const RuleSet& rules, const std::string& input, const std::string& result) {
        Module module = read(input, &rules);
        std::vector<std::string> seen{print(module)};
        rewrite(module, rules,
                {.on_firing = [&](const Record& /*record*/) { seen.push_back(print(module)); }});
        CHECK(seen.back() == result);
        for (const std::size_t count : some_below(seen.size()))
          CHECK(apply_rules(rules, input, {.max_firings = count}) == seen[count]);
      });
}

}  // namespace regraft::impl::testing
