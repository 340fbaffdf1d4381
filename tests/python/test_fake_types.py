"""The types that PyTorch's meta functions give where no rule does."""

import re

import pytest

import regraft
from aten_samples import pytorchs_calls
from regraft._compat import private
from regraft._compat.signatures import find_operator
from regraft._engine import spell
from regraft._fx.fake_types import types_of_call
from regraft._fx.writer import Types
from regraft._ir.terms import Size, TensorType, Value
from regraft._support.errors import Unsupported
from type_claims import SIGNATURES, all_agree, as_term, bare, is_expressible, run

RULES = regraft.RuleSet()


def answer(call, *inputs):
    """The call reads its inputs as %a, %b and so on."""
    lines = [f"%{name} = input : {type}" for name, type in zip("abc", inputs, strict=False)]
    results = private.schema(find_operator(call.partition("(")[0])).returns
    names = ", ".join(f"%y{i}" for i in range(len(results)))
    lines += [f"{names} = {call} : {', '.join('f32[]' for _ in results)}", "return"]
    graph = RULES.parse("regraft 1\ngraph g {\n" + "\n".join(lines) + "\n}")
    node = graph.nodes()[-2]
    found = types_of_call(node.op, node.arguments)
    return ", ".join(map(spell, found)) if isinstance(found, list) else found


@pytest.mark.parametrize(
    ("call", "inputs", "expected"),
    [
        ("aten.kron(%a, %b)", ["f32[2, 3]", "f64[4, 5]"], "f64[8, 15]"),
        ("aten.kthvalue(%a, 1)", ["bf16[s0, 3]"], "bf16[s0], i64[s0]"),
        (
            "aten.tensor_split.sections(%a, 2, 1)",
            ["f32[n, 3]"],
            "f32[n, 2] strides[3, 1], f32[n, 1] strides[3, 1]",
        ),
        ("aten.hann_window(7, dtype=f64)", [], "f64[7]"),
        ("aten.randperm(%a)", ["int<2*n>"], "i64[2*n]"),
        ("aten.tile(%a, [2, 1])", ["f32[rows, columns]"], "f32[2*rows, columns]"),
        ("aten.hstack([%a, %b])", ["f32[a]", "f32[b + 1]"], "f32[a + b + 1]"),
        (
            "aten.conv1d(%a, %b, stride=[2])",
            ["f32[2, 3, s0]", "f32[4, 3, 1]"],
            "f32[2, 4, floordiv(s0 - 1, 2) + 1]",
        ),
        ("aten.digamma(%a)", ["f32[2, 3]@cuda:0 strides[1, 2]"], "f32[2, 3]@cuda:0 strides[1, 2]"),
        ("aten.digamma(%a)", ["f32[2, 3] strides?"], "f32[2, 3] strides?"),
        ("aten.hardshrink(%a, %b)", ["f32[2]", "float"], "f32[2]"),
        ("aten.hypot(%a, 2.0)", ["bf16[]"], "bf16[]"),
    ],
)
def test_it_gives_a_type(call, inputs, expected):
    assert answer(call, *inputs) == expected


@pytest.mark.parametrize(
    ("call", "inputs"),
    [
        ("aten.nonzero(%a)", ["f32[2]"]),
        ("aten.nonzero(%a)", ["f32[s0]"]),
        ("aten.hann_window(%a)", ["int"]),
        ("aten.view_copy(%a, [6])", ["f32[s0]"]),
        ("aten.view_as_complex(%a)", ["f32[3, 2] strides?"]),
        ("aten.slice_copy.Tensor(%a, 0, 0, 5)", ["f32[s0]"]),
        ("aten.slice_copy.Tensor(%a, 0, 0, 5000)", ["f32[s0]"]),
        ("aten.split_copy.Tensor(%a, 2)", ["f32[s0]"]),
        ("aten.unbind_copy.int(%a)", ["f32[s0]"]),
    ],
)
def test_it_does_not_guess_what_the_graph_leaves_open(call, inputs):
    found = answer(call, *inputs)
    assert found is None or "min(" in found


@pytest.mark.parametrize("rows", ["2", "s0"])
def test_it_says_why_a_call_is_rejected(rows):
    assert "square" in answer("aten.linalg_inv(%a)", f"f32[{rows}, 2, 3]")


def test_verify_needs_no_annotation(forked, tmp_path):
    """For an operator with no rule, and for a call that its rule does not cover."""
    (tmp_path / "my.rules").write_text(
        "rule no_rule approximate: aten.neg(x) => aten.negative(x) where dtype(x) == f32\n"
        "rule uncovered approximate: aten.mul.Tensor(x, x) => aten.square(x)"
        " where dtype(x) == c64\n"
    )
    assert "2 ok" in forked("verify", "my.rules", "--tries", "5").stdout


def with_symbols(term):
    """The first size of each tensor becomes a symbol, the same for equal sizes."""
    if isinstance(term, list):
        return list(map(with_symbols, term))
    if isinstance(term, Value) and getattr(term.type, "shape", [0])[:1] > [1]:
        first, *rest = term.type.shape
        return Value("x", TensorType(term.type.dtype, [Size(f"n{first}"), *rest]))
    return term


@pytest.mark.slow
def test_it_covers_the_samples_of_pytorchs_own_tests():
    outcomes, symbolic = {}, {}
    calls = pytorchs_calls()
    for name in sorted(calls.keys() & re.findall(r"^op (\S+?)\(", SIGNATURES, re.M)):
        cases = list(filter(is_expressible, calls[name]))
        for case in cases[:: len(cases) // 5 + 1]:
            arguments, results = as_term(case, Types()), run(find_operator(name), case)
            try:
                actual = results and list(map(Types().of, results))
            except Unsupported:
                continue
            if actual is None:
                continue
            found = types_of_call(name, arguments)
            is_right = isinstance(found, list) and all_agree(list(map(bare, found)), actual)
            outcomes.setdefault(name, set()).add("right" if is_right else found and "wrong")
            if is_right and name not in symbolic and with_symbols(arguments) != arguments:
                symbolic[name] = isinstance(types_of_call(name, with_symbols(arguments)), list)
    right = sum(each == {"right"} for each in outcomes.values())
    print(f"right: {right}/{len(outcomes)}, symbolic: {sum(symbolic.values())}/{len(symbolic)}")
    # For these the meta function gives a scratch result another size than the CPU's kernel.
    assert {
        name for name in outcomes if "wrong" in outcomes[name] and "embedding_bag" not in name
    } == set()
    assert right > 0.95 * len(outcomes) > 750
    assert sum(symbolic.values()) > 0.8 * len(symbolic)
