"""Holds the ATen dialect against the real kernels."""

import itertools
import random
import re

import pytest
import torch

from regraft import _private
from regraft._generate_aten import aten_dialect
from regraft._literals import to_word
from regraft._rules import STANDARD_FOLDER, load_rules
from regraft._signatures import find_operator
from regraft._terms import spell
from regraft._writer import GraphWriter, Types, call, file_text

SIGNATURES = (STANDARD_FOLDER / "dialects/aten_signatures.ops").read_text()
DESCRIPTIONS = re.split(
    r"^describe ", (STANDARD_FOLDER / "dialects/aten.ops").read_text(), flags=re.M
)
TYPED = sorted(
    {
        name
        for description in DESCRIPTIONS[1:]
        if re.search(r"\bgives\b", description.partition("\n\n")[0])
        for name in re.findall(r"(?:aten|prims)\.[\w.]+", description.partition("\n\n")[0])
    }
)
DTYPES = [torch.float32] * 4 + [
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.uint8,
    torch.int8,
    torch.bool,
]


TEST_DIALECT = """
op test.marker(int case, Any[] inputs) -> ()
op test.own(Tensor x) -> Tensor is pure gives type(x) strides strides(x)
"""


def test_the_signatures_are_those_of_the_installed_pytorch():
    assert aten_dialect() == SIGNATURES


class Draws:
    """Random arguments that are often valid together."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtype = self.random.choice(DTYPES)
        self.size = self.random.choice([2, 3])
        self.rank = self.random.choice([0, 1, 2, 2, 2, 3, 3])

    def tensor(self):
        pick = self.random.choice
        rank = pick([self.rank] * 5 + [0, 1])
        shape = [pick([self.size] * 6 + [1, 4]) for _ in range(rank)]
        order = self.random.sample(range(rank), rank) if pick([0, 1]) else list(range(rank))
        dtype = pick([self.dtype] * 3 + [pick(DTYPES)])
        tensor = torch.ones([2 * shape[d] for d in order], dtype=dtype)
        tensor = tensor[tuple(slice(None, None, 2) for _ in order)]
        tensor = tensor if pick([0, 0, 1]) else tensor.contiguous()
        return tensor.permute([order.index(d) for d in range(rank)])

    def argument(self, formal):
        pick, kind = self.random.choice, str(formal.real_type)
        if formal.has_default_value() and pick([0, 1]):
            return (
                formal.default_value if "Format" not in kind and "ScalarType" not in kind else None
            )
        if kind.startswith("Optional"):
            kind = kind.removeprefix("Optional[")[:-1]
        n = self.size
        choices = {
            "Tensor": lambda: pick([self.tensor()] * 4 + [2, 2.5] * (formal.name == "other")),
            "List[Tensor]": lambda: [self.tensor() for _ in range(pick([1, 2, 2]))],
            "number": lambda: pick([2, 0.5, 1]),
            "int": lambda: pick([0, 0, 1, 1, 2, -1, -2, 5]),
            "float": lambda: 0.5,
            "bool": lambda: pick([False, True]) and formal.name != "pin_memory",
            "ScalarType": lambda: pick(DTYPES),
            "MemoryFormat": lambda: pick([torch.contiguous_format, torch.preserve_format]),
            "List[int]": lambda: pick(
                [
                    self.random.sample(range(self.rank), self.rank),
                    [-1],
                    [0],
                    [n, -1],
                    [n, n],
                    [n, n, n],
                    [n, 1, n],
                    [2, -1, n],
                    [1, 0],
                ]
            ),
        }
        return choices[kind]() if kind in choices else formal.default_value


def run(op, arguments):
    named = dict(zip((p.name for p in _private.schema(op).arguments), arguments, strict=True))
    # Python's bindings take a number for a tensor only in arithmetic, and the runtime everywhere.
    if op.__name__[:3] in ("eq.", "ne.", "lt.", "le.", "gt.", "ge."):
        op = op.overloadpacket
    try:
        return op(**named)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None


def as_graph(index, op_name, arguments):
    """A graph whose marker the rule of the same index replaces with a call of the operator."""
    writer, inputs = GraphWriter(f"g{index}", "strides=exact"), []

    def term(value):
        if isinstance(value, list):
            return f"[{', '.join(map(term, value))}]"
        if isinstance(value, torch.Tensor):
            inputs.extend(writer.add("input", "x", [Types().of(value)]))
            return f"test.own({inputs[-1].name})"  # a buffer that an in-place operator may write
        return spell(
            to_word(value) if isinstance(value, torch.dtype | torch.memory_format) else value
        )

    formal = _private.schema(find_operator(op_name)).arguments
    given = ", ".join(f"{p.name}={term(value)}" for p, value in zip(formal, arguments, strict=True))
    writer.add(call("test.marker", [index, inputs]))
    writer.add("return")
    names = ", ".join(value.name for value in inputs)
    rule = f"rule r{index} once: m @ test.marker({index}, [{names}])\n"
    return (
        writer.text(),
        rule + f"=> let y = {op_name}({given}) tag m types = [type(r) for r in results(y)]\n",
    )


@pytest.mark.parametrize("name", TYPED)
def test_type_rule(name, tmp_path):
    """Where the rule gives a type, as it does for most valid calls, the kernel agrees."""
    op = find_operator(name)
    cases = [
        [draws.argument(formal) for formal in _private.schema(op).arguments]
        for draws in map(Draws, range(120))
    ]
    graphs, rules = zip(*(as_graph(i, name, case) for i, case in enumerate(cases)), strict=True)
    (tmp_path / "t.rules").write_text(TEST_DIALECT + "".join(rules))
    loaded = load_rules([str(tmp_path / "t.rules")])
    module = loaded.read("cases", file_text([], graphs))
    loaded.rewrite(module, None, None)

    valid = typed = 0
    for index, case in enumerate(cases):
        claimed = next(
            node for node in module.nodes(f"g{index}") if node.op == "test.marker"
        ).tags.get("types")
        result = run(op, case)
        valid += result is not None
        if claimed is None:
            continue
        typed += 1
        assert result is not None, f"the kernel rejects {rules[index]}{graphs[index]}"
        results = result if isinstance(result, list | tuple) else [result]
        for type, actual in zip(claimed, results, strict=True):
            assert agrees(type, actual), (
                f"{type} against {Types().of(actual)} for {rules[index]}{graphs[index]}"
            )
    assert typed >= max(valid / 2, 1)


def agrees(type, actual):
    expected = Types().of(actual)
    if not isinstance(actual, torch.Tensor):
        return type == expected
    if (type.dtype, type.shape) != (expected.dtype, expected.shape):
        return False
    if type.strides == ...:
        return True
    strides = type.strides or torch.empty(type.shape).stride()
    pairs = zip(type.shape, strides, actual.stride(), strict=True)
    return actual.numel() == 0 or all(size == 1 or a == b for size, a, b in pairs)


def test_operators_alias_and_write_only_as_declared():
    """Calls every operator that random arguments can satisfy."""
    checked, wrong = 0, set()
    for name, parameters, results, traits in re.findall(
        r"^op (\S+?)\((.*)\) -> (.*) is (.*)$", SIGNATURES, re.M
    ):
        op, formal = find_operator(name), _private.schema(find_operator(name)).arguments
        public = not name.startswith("aten._") or "view" in name
        if not public or not SAFE.fullmatch(name):
            continue
        for seed in range(4):
            draws = Draws(seed)
            draws.dtype = torch.float32
            arguments = [draws.argument(parameter) for parameter in formal]
            inputs = [
                leaf for leaf in _private.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)
            ]
            versions = list(map(_private.version, inputs))
            outputs = [
                leaf
                for leaf in _private.tree_leaves(run(op, arguments))
                if isinstance(leaf, torch.Tensor)
            ]
            outputs = [
                output for output in outputs if output.layout == torch.strided and output.numel()
            ]
            shared = any(
                _private.shares_storage(a, b) for a, b in itertools.product(inputs, outputs)
            )
            if shared and "Tensor(" not in results:
                wrong.add(f"{name} returns an alias")
            if outputs and not shared and "view" in traits:
                wrong.add(f"{name} is no view")
            if "!" not in parameters and versions != list(map(_private.version, inputs)):
                wrong.add(f"{name} writes")
            checked += bool(outputs)
    assert sorted(wrong) == []
    assert checked > 1500


# Random arguments can crash kernels that trust their callers.
SAFE = re.compile(
    r"(?!.*(backward|conv|pool|rnn|lstm|gru|quant|fbgemm|sparse|nested|mkldnn|embedding|unfold|linalg|svd|grid|pad|batch_norm|segment|stft|set_|resize|as_strided)).*"
)
