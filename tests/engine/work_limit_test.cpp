// Rules that would run for minutes, or fill the memory, on a graph of three nodes.
#include <regex>
#include <string>

#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"

namespace regraft::impl::testing {
namespace {

std::string error(const std::string& rules) {
  return error_of([&] {
    rewritten(rules, graph_file("%x = input : f32[2]\n%y = aten.exp(%x) : f32[2]\nreturn %y"));
  });
}

/// The text so many times, with each `#` as the number of the turn and each `$` as the next.
std::string repeated(int count, std::string_view text) {
  std::string out;
  for (int turn = 0; turn < count; ++turn) {
    for (const char letter : text)
      out += letter == '#' ? concat(turn) : letter == '$' ? concat(turn + 1) : std::string{letter};
  }
  return out;
}

}  // namespace

TEST_CASE("a tag cannot grow without end") {
  const auto [grown, first, message] = GENERATE(table<std::string, std::string, std::string>({
      {"[v, v]", "[1]", "rule 'grow' gives the tag 'v' over 100000 items and characters"},
      {"v + v", "\"a\"", "rule 'grow' gives the tag 'v' over 100000 items and characters"},
      {"[v]", "[1]", "rule 'grow' nests the tag 'v' over 100 deep"},
      {"v + [1, 2]", "[1]", "these rules still fire: grow"},
  }));
  CHECK_CONTAINS(error(concat("def grown(v) = ", first, " if v == none else ", grown,
                              "\nrule grow: y @ aten.exp(_) => tag y v = grown(tag_of(y, \"v\"))")),
                 message);
}

TEST_CASE("a node gets no more tags than a file can hold") {
  const auto tags = [](int count) {
    return "rule many once: y @ aten.exp(_) =>" + repeated(count, " tag y t#");
  };
  CHECK(error(tags(256)).empty());
  CHECK_CONTAINS(error(tags(257)), "rule 'many' gives a node over 256 tags");
}

TEST_CASE("a graph cannot grow without end") {
  const std::string body =
      ": y @ aten.exp(x) => let z = aten.cat([aten.exp(x) for _ in range(100)], 0) "
      "replace y with aten.slice.Tensor(z, 0, 0, 2)\n";
  CHECK_CONTAINS(error("rule grow" + body), "rule 'grow' makes the graph grow past 100300 nodes");
  // Rules that each end count together.
  CHECK(error(repeated(2, "rule grow# once" + body)).empty());
  CHECK_CONTAINS(error(repeated(5, "rule grow# once" + body)), "rule 'grow2' makes the graph grow");
}

TEST_CASE("a loop of slow firings ends long before its last firing") {
  const std::string slow = " where sum(range(100000)) > 0";
  const std::string found = error("rule to: aten.exp(x) => aten.cos(x)" + slow +
                                  "\nrule back: aten.cos(x) => aten.exp(x)" + slow);
  CHECK(std::regex_search(found, std::regex(R"(after \d\d firings, .* still fire: back, to)")));
}

TEST_CASE("the work of all matches counts together") {
  const std::string idle = "rule idle# once: aten.exp(x) where len(range(1000000)) == 0 => x\n";
  CHECK(error(repeated(10, idle)).empty());
  CHECK_CONTAINS(error(repeated(100, idle)), "too much work: rule 'idle");
}

TEST_CASE("the checks of one large firing count as work") {
  const std::string loop = "rule busy once: aten.exp(x) => for _ in range(90000) ";
  CHECK(error(loop + "{ let _z = aten.neg(x) }").empty());
  CHECK_CONTAINS(error(loop + "{ let z = aten.neg(x) replace x with z }"),
                 "too much work: rule 'busy'");
}

TEST_CASE("a term that shares its parts counts in full") {
  const std::string doubled = repeated(60, " let v$ = [v#, v#]");
  CHECK_CONTAINS(error("rule r once: y @ aten.exp(v0)" + doubled + " => error text(v60)"),
                 "this has over 10000000 items");
  CHECK_CONTAINS(error("def f0(x) = [x]\n" + repeated(14, "def f$(x) = f#(f#(x))\n") +
                       "rule r once: aten.exp(x) where f14(x) == [] => x"),
                 "this is nested over 1000 deep");
}

}  // namespace regraft::impl::testing
