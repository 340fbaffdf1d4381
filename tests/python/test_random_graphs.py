"""Random graphs with views and writes give the same numbers before and after rewriting."""

import random
from collections import Counter

import pytest
import torch

from regraft._compat.signatures import find_operator
from regraft._config.rules import load_rules
from regraft._fx.writer import Call, GraphWriter, Source, Types
from regraft._runtime import CommContext, Program

# Each is right on its own. Only the engine keeps them from breaking a graph.
RECKLESS = """
use simplify
rule any_clone: aten.clone(x, ..) => x
rule reshape_is_view: aten.reshape(x, s) => aten.view(x, s)
rule functional: aten.neg_(x) => aten.neg(x)
then
rule in_place once: aten.relu(x) => aten.relu_(x)
rule view_is_copy once: aten.t(x) => aten.t(aten.clone(x))
rule sink once: n where uses(n) != [] => move n before first(uses(n))
rule recompute once: n @ aten.neg(_) | n @ aten.abs(_) where len(uses(n)) > 1 and not escapes(n)
  => clone again = n before last(uses(n))  redirect last(uses(n)) to again
"""

CALLS = [
    *[("neg",), ("neg",), ("neg",), ("relu",), ("abs",), ("clone",), ("mul.Tensor", 1)],
    *[("t",), ("t",), ("alias",), ("view", [-1]), ("view", [4, -1]), ("reshape", [4, -1])],
    *[("slice.Tensor", 0, 0, 2), ("slice.Tensor", 0, 2, 4), ("slice.Tensor", -1, 1, 3)],
    *[("split.Tensor", 2), ("select.int", 0, 1), ("transpose.int", 0, -1)],
    *[("neg_",), ("add_.Scalar", 3), ("add.Tensor", ...), ("sub.Tensor", ...)],
]


def draw_inputs():
    return list(torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)).clone())


def random_graph(seed, properties):
    """Runs each call as it is drawn, which gives its type and leaves out those that fail."""
    dice, writer, types = random.Random(seed), GraphWriter("g", None, bool(properties)), Types()

    def type_of(tensor):
        exact = types.of(tensor)
        return exact if properties else type(exact)(exact.dtype, exact.shape)

    values = [(writer.add(Call("input"), "x", [type_of(x)])[0], x.clone()) for x in draw_inputs()]
    while len(values) < 24:
        name, *rest = dice.choice(CALLS)
        pairs = [dice.choice(values[-3:] if dice.random() < 0.8 else values)]
        pairs += [dice.choice(values) if item is ... else (item, item) for item in rest]
        try:
            result = find_operator(f"aten.{name}")(*(tensor for _, tensor in pairs))
        except (RuntimeError, IndexError):
            continue
        results = result if isinstance(result, list) else [result]
        line = Call(f"aten.{name}", [term for term, _ in pairs])
        values += zip(writer.add(line, "v", list(map(type_of, results))), results, strict=True)
    returned = [value for value, _ in [*dice.sample(values, 3), values[-1]]]
    writer.add_return(returned)
    return Source([writer])


def observe(module):
    """The outputs and the inputs afterwards, and again after the caller has written each output."""
    inputs = [x.clone() for x in draw_inputs()]
    visible = Program(module, "g", True).forward(list(inputs), CommContext({})) + inputs
    seen = [tensor.tolist() for tensor in visible]
    for tensor in visible:
        tensor.add_(1)
    return seen, [tensor.tolist() for tensor in visible]


@pytest.mark.parametrize("properties", ["", "strides=exact"])
def test_rewriting_keeps_the_numbers(properties, tmp_path):
    (tmp_path / "reckless.rules").write_text(RECKLESS)
    rules, fired = load_rules([str(tmp_path / "reckless.rules")]), Counter()
    for seed in range(1500):
        module = random_graph(seed, properties).module(rules)
        before, expected = module.text(), observe(module)
        fired.update(rules.rewrite(module, None, None)[0])
        reread = rules.read("rewritten", module.text())
        assert reread.text() == module.text()
        assert observe(reread) == expected, f"seed {seed}\n{before}{module.text()}"
    assert (
        min(fired[name] for name in ("any_clone", "cancel_neg", "sink", "in_place", "functional"))
        > 20
    )
