#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"
#include "syntax/diff.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::testing {
namespace {

constexpr std::string_view kEverything = R"(regraft 1
type ptr<T>
literal Mode = fast
op my.kernel(Tensor(a!) x, ptr<i32> p, Mode m=fast, *, float[]? scales=none) -> (Tensor(a!), int) is effect(io)
graph branch {
  %x = input : f32[2]
  return %x
}
graph step(stage=step, strides=exact) {
  %w = param "café \"w\"\x0a" : bf16[4, 3]@cuda:1 {frozen, id=7, module="a.b"}
  %n = input : int<s0>
  %p = input : ptr<i32>
  %x = input : f32[2*s0 + 1, floordiv(s0, 2)] strides[1, 2*s0 + 1]
  %c = constant [1.0, -inf, nan, -0.0, 1e-05] : f32[5]
  %k, %count = my.kernel(%x, %p, scales=[0.5]) : f32[2] strides?, int
  %z = aten.zeros([%n, 2], dtype=i64, device=cuda:0) : i64[s0, 2]@cuda:0
  %i = aten.index.Tensor(%x, [none, %z]) : f32[2]
  %a, %b, %gone = aten.native_layer_norm_backward(%i, %i, [2], %i, %i, none, none, [true, true, false]) : f32[2], f32[2], none
  %r = control.cond(true, @branch, @branch, [%a]) : f32[2]
  return %r, none, 3
backward:
  %dw = input : bf16[4, 3]@cuda:1
  grad %w = %dw
}
)";

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string fault_in(std::string_view body) {
  return error_of([body] { read(graph_file(concat("%x = input : f32[4]\n", body))); });
}

}  // namespace

TEST_CASE("a canonical file prints as it was read") {
  CHECK(print(read(std::string(kEverything))) == kEverything);
}

TEST_CASE("other spellings print canonically") {
  const std::string text = print(read(graph_file(R"(
    %x=input:f32[ 1+s0*2 , ]@cpu   # a comment
    %y = aten.add.Tensor(other=%x, self=%x, alpha=1) : f32[2*s0+1] {b=1, a=true}
    %z = aten.dropout(%y, 0, True) : f32[s0+s0+1]
    %s = aten.slice.Tensor(%z, 0, none, 1) : f32[1]
    return %s)")));
  CHECK_CONTAINS(text, "  %x = input : f32[2*s0 + 1]\n");
  CHECK_CONTAINS(text, "  %y = aten.add.Tensor(%x, %x) : f32[2*s0 + 1] {a, b=1}\n");
  CHECK_CONTAINS(text, "aten.dropout(%y, 0.0, true)");
  CHECK_CONTAINS(text, "aten.slice.Tensor(%z, end=1)");
}

TEST_CASE("a file reads the same however it was saved") {
  const std::string clean(kEverything);
  const std::string latin1 = replaced(clean, "é", "\xe9");
  std::string utf16 = "\xff\xfe";
  for (const char letter : latin1) utf16 += {letter, '\0'};
  const std::string saved =
      GENERATE_COPY("\xef\xbb\xbf" + replaced(clean, "\n", "\r\n"), replaced(clean, "\n", "\r"),
                    replaced(clean, "  ", "\t"), replaced(clean, "  ", "\xc2\xa0"),
                    clean.substr(0, clean.size() - 1), "\n# naïve\n" + clean, latin1, utf16);
  CHECK(print(read(saved)) == clean);
}

TEST_CASE("a malformed graph is refused with its place and cause") {
  const auto [body, message] = GENERATE(table<std::string, std::string>({
      {"%y = aten.neg(%z) : f32[4]", "4:15: error: %z is not defined"},
      {"%y = aten.neg(%z) : f32[4]\n %z = input : f32[4]", "4:15: error: %z is used before"},
      {"%x = input : f32[4]", "4:1: error: %x is already defined"},
      {"%y = aten.negg(%x) : f32[4]", "did you mean 'aten.neg'?"},
      {"%y = aten.add(%x, %x) : f32[4]", "its overloads are aten.add.Scalar, aten.add.Tensor"},
      {"%y = aten.neg(%x)", "4:18: error: expected ':' and a type"},
      {"%y = aten.neg(%x : f32[4]", "4:18: error: expected ',' or ')', found ':'"},
      {"%y = aten.neg(%x, 1) : f32[4]", "4:19: error: too many arguments"},
      {"%y = aten.neg() : f32[4]", "4:6: error: aten.neg needs the argument 'self'"},
      {"%y = aten.add.Tensor(%x, %x, 2) : f32[4]", "must be given by name"},
      {"%y = aten.view(%x, 4) : f32[4]", "4:20: error: argument 'size' of aten.view takes int[]"},
      {"%y = aten.neg(%x) : int", "4:21: error: aten.neg gives Tensor, not int"},
      {"aten.neg(%x)", "gives 1 result, not 0"},
      {"%a, %b = aten.max.dim(%x, 0) : f32[]", "2 results but 1 type"},
      {"%y = input : f33[4]", "4:14: error: unknown element type 'f33'"},
      {"%y = input : f32[-1]", "sizes must be non-negative"},
      {"%y = input : f32[4]@gpu", "unknown device 'gpu'"},
      {"%y = input : f32[99999999999999999999]", "4:18: error: this integer does not fit"},
      {"%é = param \"w : f32[4]", "4:12: error: this string has no closing quote"},
      {"%c = constant [1] : f32[2]\nreturn", "a flat list of 2 numbers"},
      {"", "2:7: error: graph 'g' has no 'return'"},
      {"return\n%y = input : f32[4]", "5:6: error: only 'backward:' may follow 'return'"},
      {"grad %x = %x\nreturn", "'grad' belongs after 'backward:'"},
      {"return\nbackward:\n%d = input : f32[2]\ngrad %x = %d", "does not have the type of %x"},
      {"return\nbackward:\ngrad %x = %x\ngrad %x = %x", "7:1: error: %x already has a gradient"},
      {"%p = comm.all_reduce(%x) : f32[4]\nreturn %p", "5:1: error: %p is read before its wait"},
      {"%p = comm.all_reduce(%x) : f32[4]\nreturn", "%p must have exactly one use, its wait"},
      {"%n = aten.neg(%x) : f32[4]\n%t = aten.t(%n) : f32[4]\ncomm.release(%n)\nreturn %t",
       "7:1: error: %t is used after its release"},
      {"comm.release(%x)\nreturn", "%x cannot be released"},
      {"control.cond(true, @g, @g, [])", "no graph named 'g' comes before this one"},
      {"return " + std::string(100'000, '['), "nested more than 200 deep"},
  }));
  CHECK_CONTAINS(fault_in(body), message);
}

TEST_CASE("a file that is not a whole graph file is refused") {
  CHECK_CONTAINS(error_of([] { read(""); }), "in.graph:1:1: error: a graph file starts with");
  CHECK_CONTAINS(error_of([] { read("regraft 2\n"); }), "1:9: error: this file has format 2");
  CHECK_CONTAINS(error_of([] { read("regraft 1\n"); }), "holds no graph");
  CHECK_CONTAINS(error_of([] { read("regraft 1\ngraph g {\nreturn\n"); }), "has no closing '}'");
}

TEST_CASE("a diff has hunks with three lines of context") {
  const std::string before = "a\nb\nc\nd\ne\nf\ng\nh\ni\nj\nk\n";
  CHECK(unified_diff(before, before, "old", "new").empty());
  CHECK(unified_diff(before, "x\n" + replaced(before, "j\n", "y\nz\n"), "old", "new") ==
        "--- old\n+++ new\n@@ -1,3 +1,4 @@\n+x\n a\n b\n c\n"
        "@@ -7,5 +8,6 @@\n g\n h\n i\n-j\n+y\n+z\n k\n");
}

}  // namespace regraft::impl::testing
