// Each guarantee has a graph where the rule fires, and a nearly equal one where it must not.
#include "ir/text.hpp"
#include "support/catch.hpp"
#include "support/fixtures.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::testing {
namespace {

constexpr std::string_view kCancel = "rule r: aten.neg(aten.neg(x)) => x";

/// The lines follow two inputs, and `T` stands for their type.
std::string file(std::string lines) {
  for (std::size_t at = 0; (at = lines.find(": T", at)) != std::string::npos;)
    lines.replace(at, 3, ": f32[2, 2]");
  return graph_file("%x = input : f32[2, 2]\n%w = input : f32[2, 2]\n" + lines,
                    "op my.kernel(Tensor x) -> Tensor\n");
}

std::string declared(std::string_view rule) {
  return concat("op my.kernel(Tensor x) -> Tensor\n", rule);
}

void fires(std::string_view rule, const std::string& lines) {
  const Outcome outcome = rewritten(declared(rule), file(lines));
  CAPTURE(rule, lines, outcome.refusal);
  CHECK(outcome.report.fired.contains("r"));
}

/// The firing is refused for this reason, and leaves the graph as it was.
void refused(std::string_view rule, const std::string& lines, const std::string& reason) {
  const Outcome outcome = rewritten(declared(rule), file(lines));
  CAPTURE(rule, lines);
  CHECK_CONTAINS(outcome.refusal, reason);
  CHECK(outcome.text == print(read(file(lines))));
}

}  // namespace

TEST_CASE("no read moves across a write, through any view") {
  const auto around = [](const std::string& middle) {
    return "%a = aten.neg(%x) : T\n" + middle +
           "\n%b = aten.neg(%a) : T\n%y = aten.relu(%b) : T\nreturn %y";
  };
  fires(kCancel, around("%m = aten.zero_(%w) : T"));
  refused(kCancel, around("%m = aten.zero_(%x) : T"), "%m writes the storage of %x");
  refused(kCancel, around("%m = aten.zero_(%a) : T"), "%m writes the storage of %a");
  const std::string view = GENERATE("%v = aten.t(%x) : T", "%v = aten._unsafe_view(%x, [2, 2]) : T",
                                    "%u, %v = aten.unbind.int(%x) : f32[2], f32[2]",
                                    "%v = aten.reshape(%x, [2, 2]) : T");
  refused(kCancel, around(view + "\n%m = aten.zero_(%v) : T"), "%m writes the storage of %x");
}

TEST_CASE("buffers do not become one if either is written later") {
  const auto then = [](const std::string& write) {
    return "%a = aten.neg(%x) : T\n%b = aten.neg(%a) : T\n" + write +
           "\n%y = aten.mm(%b, %x) : T\nreturn %y";
  };
  fires(kCancel, then("%m = aten.zero_(%w) : T"));
  refused(kCancel, then("%m = aten.zero_(%x) : T"), "writes the storage of %x later");
  refused(kCancel, then("%m = aten.zero_(%b) : T"), "writes the storage of %b later");
  fires("rule r: aten.neg(aten.neg(x)) => aten.clone(x)", then("%m = aten.zero_(%b) : T"));
}

TEST_CASE("a view does not become a copy if either is written later") {
  const std::string lines =
      "%v = aten.alias(%x) : T\n%m = aten.zero_(%x) : T\n%y = aten.relu(%v) : T\nreturn %y";
  fires("rule r: aten.alias(x) => x", lines);
  refused("rule r: aten.alias(x) => aten.clone(x)", lines, "%m writes the storage of %v later");
}

TEST_CASE("an output does not come to share an input's or another output's storage") {
  const std::string lines = "%s = aten.sin(%x) : T\n%a = aten.neg(%s) : T\n%b = aten.neg(%a) : T\n";
  fires(kCancel, lines + "return %b");
  fires(kCancel, lines + "return %b\nbackward:\n%d = aten.cos(%s) : T\ngrad %x = %d");
  refused(kCancel, lines + "%t = aten.t(%b) : T\nreturn %t, %s", "would share storage");
  refused(kCancel, "%a = aten.neg(%x) : T\n%b = aten.neg(%a) : T\nreturn %b",
          "would share storage");
  refused("rule r: aten.t(x) => aten.t(aten.clone(x))", "%t = aten.t(%x) : T\nreturn %t",
          "would stop sharing");
}

TEST_CASE("a write is added or removed only where nothing sees it") {
  const std::string in_place = "rule r: aten.relu(x) => aten.relu_(x)";
  const std::string lines = "%s = aten.sin(%x) : T\n%r = aten.relu(%s) : T\n";
  fires(in_place, lines + "return %r");
  refused(in_place, lines + "%y = aten.mm(%r, %s) : T\nreturn %y", "is visible later");
  refused(in_place, "%r = aten.relu(%x) : T\n%y = aten.sin(%r) : T\nreturn %y", "is visible later");
  const std::string functional = "rule r: aten.relu_(x) => aten.relu(x)";
  fires(functional, "%s = aten.sin(%x) : T\n%r = aten.relu_(%s) : T\nreturn %r");
  refused(functional, "%r = aten.relu_(%x) : T\n%y = aten.sin(%r) : T\nreturn %y",
          "is visible later");
}

TEST_CASE("a replacement is well typed and keeps the type") {
  const std::string lines = "%y = aten.sin(%x) : T\nreturn %y";
  refused("rule r: aten.sin(x) => aten._to_copy(x, dtype=f16)", lines,
          "has the type f16[2, 2], not f32[2, 2]");
  refused("rule r: aten.sin(x) => aten.mm(x, aten._to_copy(x, dtype=f16))", lines,
          "aten.mm does not accept");
  refused("rule r: aten.mul.Tensor(x, y) => y where rank(y) == 0",
          "%y = aten.mul.Tensor(%x, 2) : T\nreturn %y", "not a value");
  fires("rule r: aten.sin(x) => aten.digamma(x) : type(x)", lines);
  refused("rule r: p @ input() => retype p to reshaped(p, [4]) where uses(p) != []", lines,
          "%y still needs %x");
}

TEST_CASE("strides count where a later view depends on them") {
  const std::string rule = "rule r: aten.clone(x, ..) => x";
  const std::string lines =
      "%t = aten.t(%x) : T\n%c = aten.clone(%t, memory_format=contiguous_format) : T\n%s = "
      "aten.sin(%c) : T\n";
  fires(rule, lines + "return %s");
  refused(rule, lines + "%v = aten.view(%s, [4]) : f32[4]\nreturn %v", "%v depends on them");
  fires(rule,
        "%c = aten.clone(%x) : T\n%s = aten.sin(%c) : T\n%v = aten.view(%s, [4]) : f32[4]\nreturn "
        "%v");
  refused("rule r: aten.reshape(x, s) => aten.view(x, s)",
          "%t = aten.t(%x) : T\n%v = aten.reshape(%t, [4]) : f32[4]\n%y = aten.sin(%v) : "
          "f32[4]\nreturn %y",
          "may not work on the strides");
}

TEST_CASE("unknown strides may change where nothing rests on them") {
  const auto fired = [](std::string_view rest) {
    const std::string text = concat(
        "regraft 1\ngraph g(strides=exact) {\n%x = input : f32[2, 2]\n",
        "%u = aten.neg(%x) : f32[2, 2] strides?\n%s = aten.sin(%u) : f32[2, 2] ", rest, "\n}\n");
    return rewritten("rule r: aten.neg(x) => aten.abs(x)", text).report.fired.contains("r");
  };
  const std::string product = "\n%y = aten.mm(%s, %x) : f32[2, 2]\nreturn %y";
  CHECK(fired("strides?" + product));
  CHECK_FALSE(fired("strides?\nreturn %s"));
  // Here they do rest on them, and can be inferred again.
  CHECK(fired("strides[1, 2]" + product));
  CHECK(fired("strides?\n%v = aten.view(%s, [4]) : f32[4]\nreturn %v"));
}

TEST_CASE("effects keep their number and order unless the rule says otherwise") {
  const std::string draws =
      "%a = aten.rand_like(%x) : T\n%b = aten.rand_like(%w) : T\n%y = aten.neg(%a) : T\nreturn %y, "
      "%b";
  fires("rule r: aten.rand_like(x) => aten.randn_like(x) : type(x)", draws);
  refused("rule r: aten.rand_like(x) => aten.zeros_like(x)", draws, "drop the effect");
  fires("rule r changes random: aten.rand_like(x) => aten.zeros_like(x)", draws);
  refused("rule r: aten.neg(aten.rand_like(x)) => aten.randn_like(x) : type(x)", draws,
          "add the effect");
  refused("rule r: y @ aten.neg(a @ aten.rand_like(_)) => move a before y", draws,
          "%a cannot move across %b");
  refused("rule r: my.kernel(x) => aten.sin(x)", "%y = my.kernel(%x) : T\nreturn %y",
          "changes opaque");
  CHECK(rewritten("rule r: aten.neg(aten.rand_like(x)) => aten.zeros_like(x)", file(draws))
            .operators == "rand_like rand_like zeros_like");
}

TEST_CASE("definitions precede uses") {
  const std::string lines =
      "%a = aten.sin(%x) : T\n%c = aten.cos(%x) : T\n%y = aten.neg(%a) : T\nreturn %y, %c";
  fires("rule r: y @ aten.neg(a) => move y after a", lines);
  refused("rule r: y @ aten.neg(a) => move y before a", lines, "%a is used before its definition");
  refused("rule r: y @ aten.neg(a) => move a after y", lines, "%a is used before its definition");
  refused("rule r: y @ aten.neg(a) => redirect uses(a) to y", lines, "before its definition");
  refused("rule r: y @ aten.neg(a) => erase a", lines, "%a is still used by %y");
  refused("rule r: y @ aten.neg(a) => insert comm.release(a) after last(uses(y))", lines,
          "would follow 'return'");
  refused("rule r: y @ aten.neg(a) => tag y seen move y after a erase a", lines, "still used");
}

TEST_CASE("nothing reads a buffer before its wait or after its release") {
  const std::string lines =
      "%a = aten.sin(%x) : T\n%t = aten.t(%a) : T\n%y = aten.neg(%t) : T\nreturn %y";
  fires("rule r once: y @ aten.neg(aten.t(a)) => insert comm.release(a) after y", lines);
  refused("rule r once: y @ aten.neg(aten.t(a)) => insert comm.release(a) before y", lines,
          "after its release");
  refused("rule r once: y @ aten.neg(_) => insert comm.release(y) after y", lines, "the caller's");
  fires("rule r: aten.sin(x) => comm.wait(comm.all_reduce(x))", lines);
  refused("rule r: aten.sin(x) => comm.all_reduce(x)", lines, "before its wait");
  refused(
      "rule r: s @ comm.wait(_) => move s before last(uses(s))",
      "%p = comm.all_reduce(%x) : T\n%s = comm.wait(%p) : T\n%m = aten.zero_(%x) : T\nreturn %s",
      "cannot move across %m");
}

TEST_CASE("a tensor that is reshaped in place is not taken for its view") {
  const auto with = [](const std::string& write) {
    return "%a = aten.t(%x) : T\n%m = " + write +
           " : T\n%b = aten.t(%a) : T\n%y = aten.exp(%b) : T\nreturn %y";
  };
  fires("rule r: aten.t(aten.t(x)) => x", with("aten.zero_(%x)"));
  refused("rule r: aten.t(aten.t(x)) => x", with("aten.t_(%x)"), "%m changes the layout");
}

TEST_CASE("storage stays the same under an operator that sees all of it") {
  refused("rule r: aten.clone(x) => x",
          "%s = aten.select.int(%x, 0, 1) : f32[2]\n%c = aten.clone(%s) : f32[2]\n"
          "%v = aten.as_strided(%c, [2], [1], 0) : f32[2]\n%y = aten.exp(%v) : f32[2]\nreturn %y",
          "%v depends on where %c lies");
}

TEST_CASE("a new write overlaps neither itself nor its other operands") {
  const std::string rule =
      "rule r: aten.add.Tensor(a, b) => aten.add_.Tensor(a, b) where name(b) != \"%e\" and rank(b) "
      "== 2";
  const auto adding = [](const std::string& operands) {
    return "%e = aten.exp(%x) : T\n%t = aten.t(%e) : T\n%row = aten.select.int(%e, 0, 0) : f32[2]\n"
           "%rows = aten.expand(%row, [2, 2]) : T\n%y = aten.add.Tensor(" +
           operands + ") : T\nreturn %y";
  };
  fires(rule, adding("%e, %w"));
  refused(rule, adding("%e, %t"), "has yet to read");
  refused(rule, adding("%rows, %w"), "has yet to read");
}

TEST_CASE("effects are not reordered by copying them") {
  refused(
      "rule r once: b @ aten.rand_like(_) let a @ aten.rand_like(_) = previous(b)"
      " => clone c = b before a clone d = a after b replace a with d replace b with c",
      "%a = aten.rand_like(%x) : T\n%b = aten.rand_like(%w) : T\nreturn %a, %b", "may reorder");
}

TEST_CASE("an unfinished operation reads its operand until its wait") {
  const std::string lines =
      "%a = aten.exp(%x) : T\n%p = comm.all_reduce(%a) : T\n%y = comm.wait(%p) : T\nreturn %y";
  const std::string head = "rule r once: _y @ comm.wait(_p @ comm.all_reduce(a)) => insert ";
  fires(head + "comm.release(a) after _y", lines);
  refused(head + "comm.release(a) after _p", lines, "after its release");
  refused(head + "aten.zero_(a) after _p", lines, "is visible later");
}

TEST_CASE("a clone reads what its original read") {
  const std::string rule =
      "rule r once: y @ aten.neg(a) => clone b = a before y redirect uses(a) to b";
  const auto around = [](const std::string& write) {
    return "%a = aten.sin(%x) : T\n" + write + "\n%y = aten.neg(%a) : T\nreturn %y";
  };
  fires(rule, around("%m = aten.zero_(%w) : T"));
  refused(rule, around("%m = aten.zero_(%x) : T"), "%m writes the storage of %x in between");
}

}  // namespace regraft::impl::testing
