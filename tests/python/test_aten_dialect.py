"""Holds the ATen dialect against the real kernels."""

import itertools
import random
import re
from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import models
import regraft
from regraft._cli.generate_aten import aten_dialect
from regraft._compat import private
from regraft._compat.literals import to_word
from regraft._compat.signatures import find_operator, operator_name
from regraft._config.rule_set import STANDARD_FOLDER
from regraft._config.rules import load_rules
from regraft._engine import spell
from regraft._fx.writer import Call, GraphWriter, Source, Types

SIGNATURES = (STANDARD_FOLDER / "dialects/aten/signatures.ops").read_text()
DESCRIPTIONS = [
    description
    for file in sorted((STANDARD_FOLDER / "dialects/aten").glob("*.ops"))
    for description in re.findall(r"^describe .*(?:\n .*)*", file.read_text(), re.MULTILINE)
]
TYPED = {
    name
    for description in DESCRIPTIONS
    if re.search(r"\bgives\b", description)
    for name in re.findall(r"(?:aten|prims)\.[\w.]+", description)
}
# Random arguments seldom suit these, or their rules trust what the arguments hold. They are held
# against the calls that real models make instead.
NEED_REAL_CALLS = re.compile(
    r".*(embedding|gather|index|scatter|slice_backward|select_backward|layer_norm|nll_loss|attention"
    r"|gelu_b|dropout_backward|softmax_backward|split_with|constant_pad|baddbmm|linear|aten\.mv|where|masked).*"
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
    named = dict(zip((p.name for p in private.schema(op).arguments), arguments, strict=True))
    # Python's bindings take a number for a tensor only in arithmetic, and the runtime everywhere.
    if op.__name__[:3] in ("eq.", "ne.", "lt.", "le.", "gt.", "ge."):
        op = op.overloadpacket
    try:
        return op(**named)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None


def as_graph(index, op_name, arguments):
    """A graph whose marker the rule of the same index replaces with a call of the operator."""
    writer, inputs = GraphWriter(f"g{index}", exact_strides=True), []

    def term(value):
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(term, value))}]"
        if isinstance(value, torch.Tensor):
            inputs.extend(writer.add(Call("input"), "x", [Types().of(value)]))
            return f"test.own({inputs[-1].name})"  # a buffer that an in-place operator may write
        return spell(
            to_word(value)
            if isinstance(value, torch.dtype | torch.memory_format | torch.device | torch.layout)
            else value
        )

    formal = private.schema(find_operator(op_name)).arguments
    given = ", ".join(f"{p.name}={term(value)}" for p, value in zip(formal, arguments, strict=True))
    writer.add(Call("test.marker", [index, inputs]))
    writer.add_return()
    names = ", ".join(value.name for value in inputs)
    rule = f"rule r{index} once changes random: m @ test.marker({index}, [{names}])\n"
    return (
        writer,
        rule + f"=> let y = {op_name}({given}) tag m types = [type(r) for r in results(y)]\n",
    )


@pytest.mark.parametrize("name", sorted(n for n in TYPED if not NEED_REAL_CALLS.fullmatch(n)))
def test_type_rule(name, tmp_path):
    """Where the rule gives a type, as it does for most valid calls, the kernel agrees."""
    op = find_operator(name)
    cases = [
        [draws.argument(formal) for formal in private.schema(op).arguments]
        for draws in map(Draws, range(120))
    ]
    valid, typed = hold_against_kernel(name, cases, tmp_path)
    assert typed >= max(valid / 4, 1)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        formal = private.schema(op).arguments
        given = dict(zip((p.name for p in formal), args, strict=False)) | (kwargs or {})
        self.calls[operator_name(op)].append([given.get(p.name, p.default_value) for p in formal])
        return op(*args, **(kwargs or {}))


def test_type_rules_on_the_calls_of_real_models(tmp_path):
    x, index = torch.randn(3, 3, requires_grad=True), torch.tensor([[0, 2]])
    built = [models.llama(), models.gpt2()]
    with Recording() as recording:
        for model in built:
            models.next_token(model, torch.Generator().manual_seed(0)).backward()
        parts = [
            x.gather(1, index),
            x[index],
            x[0],
            x.mv(x[1]),
            x.softmax(0),
            torch.where(x > 0, x, x.t()),
        ]
        parts += [*x.split([1, 2]), x.masked_fill(x > 0, 1), torch.native_dropout(x, 0.5, True)[0]]
        parts += [
            x.baddbmm(x[None], x[None]),
            x.scatter(0, index, x[:1, :2]),
            torch.nn.functional.gelu(x),
        ]
        sum(part.sum() for part in parts).backward()
    recording.calls["aten.linear"] = [[x, x, None], [x[None], x[:2], x[0, :2]]]
    q, k = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8)
    recording.calls["aten.scaled_dot_product_attention"] = [
        [q, q, q[..., :6], None, 0.0, True, None, False],
        [q, k, k, None, 0.0, False, None, True],
        [q, k, k, None, 0.0, False, None, False],
    ]
    assert {name for name in TYPED if NEED_REAL_CALLS.fullmatch(name)} - set(
        recording.calls
    ) == set()
    for name in sorted(TYPED & set(recording.calls)):
        cases = [
            [a.detach() if isinstance(a, torch.Tensor) else a for a in call]
            for call in recording.calls[name][:20]
        ]
        assert hold_against_kernel(name, cases, tmp_path)[1] > 0, name


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_every_operator_of_the_test_models_has_a_type_rule(name):
    ids = torch.ones(2, 5, dtype=torch.int64)
    graph = regraft.capture(getattr(models, name)(), input_ids=ids, labels=ids)
    assert set(re.findall(r" = ((?:aten|prims)\.[\w.]+)\(", graph)) - TYPED == set()


def hold_against_kernel(name, cases, folder):
    """Returns how many of the calls are valid, and how many of them the rule gives a type."""
    op = find_operator(name)
    graphs, rules = zip(*(as_graph(i, name, case) for i, case in enumerate(cases)), strict=True)
    (folder / "t.rules").write_text(TEST_DIALECT + "".join(rules))
    loaded = load_rules([str(folder / "t.rules")])
    module = Source(graphs).module(loaded)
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
    return valid, typed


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
        op, formal = find_operator(name), private.schema(find_operator(name)).arguments
        public = not name.startswith("aten._") or "view" in name
        if not public or not SAFE.fullmatch(name):
            continue
        for seed in range(4):
            draws = Draws(seed)
            draws.dtype = torch.float32
            arguments = [draws.argument(parameter) for parameter in formal]
            inputs = [
                leaf for leaf in private.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)
            ]
            versions = list(map(private.version, inputs))
            outputs = [
                leaf
                for leaf in private.tree_leaves(run(op, arguments))
                if isinstance(leaf, torch.Tensor)
            ]
            outputs = [
                output for output in outputs if output.layout == torch.strided and output.numel()
            ]
            shared = any(
                private.shares_storage(a, b) for a, b in itertools.product(inputs, outputs)
            )
            if shared and "Tensor(" not in results:
                wrong.add(f"{name} returns an alias")
            if outputs and not shared and "view" in traits:
                wrong.add(f"{name} is no view")
            if "!" not in parameters and versions != list(map(private.version, inputs)):
                wrong.add(f"{name} writes")
            checked += bool(outputs)
    assert sorted(wrong) == []
    assert checked > 1500


# Random arguments can crash kernels that trust their callers.
SAFE = re.compile(
    r"(?!.*(backward|conv|pool|rnn|lstm|gru|quant|fbgemm|sparse|nested|mkldnn|embedding|unfold|linalg|svd|grid|pad|batch_norm|segment|stft|set_|resize|as_strided)).*"
)
