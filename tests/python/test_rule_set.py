"""The engine from Python."""

import enum
import fractions
import signal
import subprocess
import sys

import pytest

import regraft
from regraft.terms import Word

DIALECT = "type num<BITS>\nop toy.scale(num x, int by) -> Any is pure gives type(x)\n"
GRAPH = (
    "regraft 1\ngraph g {\n%x = input : num<8>\n%y = toy.scale(%x, 3) : num<8> {id=7}\nreturn %y\n}"
)


def toy(rules="", **functions):
    texts = {"toy.rules": DIALECT + rules}
    return regraft.RuleSet("toy.rules", texts=texts, functions=functions, standard_dialects=False)


def test_it_does_not_import_torch(root):
    program = f"""
import sys, regraft
rules = regraft.RuleSet(["zero3"], {{"world": 2}})
print(rules.rewrite(rules.read({str(root / "docs/examples/linear.graph")!r})).graph)
assert "torch" not in sys.modules and regraft.__version__
"""
    assert "comm.all_gather" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_functions_and_an_observer():
    rules = toy(
        "rule r: toy.scale(x, n) where odd(n) and type(x) == of(8) => toy.scale(x, n + bits(x))",
        odd=lambda n: n % 2 == 1,
        of=lambda bits: Word("num", [bits]),
        bits=lambda x: x.type.parameters[0] + 1,
    )
    before, seen = toy().parse(GRAPH), []
    result = rules.rewrite(before, seen.append)
    assert result.fired == {"r": 1}
    assert [graph.nodes()[1].arguments[1] for graph in (before, result.graph)] == [3, 12]
    (firing,) = seen
    assert (firing.rule, firing.file, firing.line) == ("r", "toy.rules", 3)
    assert firing.matched[0].tags == firing.made[0].tags == {"id": 7}


def test_mistakes_are_data(tmp_path):
    with pytest.raises(regraft.Error) as raised:
        toy("rule a: toy.scal(x, _) => x\nrule b: toy.scale(x, _) => z")
    assert [(d.line, d.column) for d in raised.value.diagnostics] == [(3, 9), (4, 28)]
    assert [d.severity for d in toy("rule r: toy.scale(x, n) => x").warnings] == ["warning"]
    with pytest.raises(regraft.Error, match="cannot read"):
        toy().read(tmp_path / "absent.graph")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: 1 // 0, ZeroDivisionError, "zero"),
        (lambda x: x, regraft.Error, "toy.rules:3:31: error: 'f' failed"),
        (lambda x: object(), TypeError, "of 'f', .* is not a term"),
        (lambda x: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, None),
    ],
)
def test_a_failing_function_ends_the_rewrite(function, error, message):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    rules = toy("rule r: toy.scale(x, _) where f(x) => x", f=function)
    with pytest.raises(error, match=message):
        rules.rewrite(rules.parse(GRAPH))


def test_text_is_not_a_graph():
    with pytest.raises(TypeError, match="from `parse` or `read`, not str"):
        regraft.RuleSet().rewrite(GRAPH)


def test_a_function_may_give_any_kind_of_number():
    three = enum.IntEnum("Count", {"three": 3}).three
    rule = "rule r: toy.scale(x, n) where n == f() and g() == 0.5 => x"
    rules = toy(rule, f=lambda: three, g=lambda: fractions.Fraction(1, 2))
    assert rules.rewrite(rules.parse(GRAPH)).fired == {"r": 1}
