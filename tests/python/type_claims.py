"""Asks the engine what the ATen dialect says of calls, and compares that with PyTorch's answer."""

import dataclasses
import functools
import re
import tempfile
from pathlib import Path

import torch

from aten_samples import REJECTIONS
from regraft._compat import private
from regraft._compat.literals import to_literal
from regraft._compat.signatures import find_operator
from regraft._config.rule_set import STANDARD_FOLDER
from regraft._config.rules import load_rules
from regraft._engine import spell
from regraft._fx.fake_types import types_of_call
from regraft._fx.writer import Call, GraphWriter, Source, Types
from regraft._ir.terms import TensorType, Value
from regraft._support.errors import Unsupported

SIGNATURES = (STANDARD_FOLDER / "dialects/aten/signatures.ops").read_text()
DESCRIPTIONS = [
    description
    for file in sorted((STANDARD_FOLDER / "dialects/aten").glob("*.ops"))
    for description in re.findall(r"^describe .*(?:\n .*)*", file.read_text(), re.MULTILINE)
]


def described(clause):
    having = (text for text in DESCRIPTIONS if re.search(clause, text))
    return {name for text in having for name in re.findall(r"(?:aten|prims)\.[\w.]+", text)}


TYPED = described(r"\bgives (?!\?(\n|$))")
STRIDED = described(r"\bis strided\b")
DESCRIBED = described(r"\b(where|gives|strides) ")
# For permuted operands, their meta functions give other strides than their kernels.
META_HAS_OTHER_STRIDES = {"aten._log_softmax_backward_data", "aten.native_layer_norm_backward"}


@dataclasses.dataclass
class Claim:
    arguments: list
    """As terms."""
    actual: list | None
    """The types of PyTorch's results, unless it rejects the call."""
    types: list | None = None
    """Those that the rule gives."""
    layouts: list | None = None
    """The actual types with the rule's strides, unless it finds the operands' unfit."""
    is_accepted: bool = False
    """Whether the call can be made with the actual types as its annotation."""


def _marker(name):
    return f"test.of_{name.replace('.', '_')}"


def _rule(name, tag):
    """A marker holds a call's arguments and its actual results, and gets the answer as a tag."""
    op, marker = find_operator(name), _marker(name)
    written, formal = private.written_parameters(op), private.schema(op).arguments
    given = {
        p.name: f"owned(a[{i}])" if p.name in written or "running" in p.name else f"a[{i}]"
        for i, p in enumerate(formal)
    }
    call = f"{name}({', '.join(f'{key}={value}' for key, value in given.items())})"
    made = {
        "types": call,
        "is_accepted": f"{call} : bare(r)",
        "layouts": f'call("{name}", [{", ".join(given.values())}], bare(r))',
    }
    return (
        f"rule {marker[5:]}_{tag} changes random: m @ {marker}(a, r)\n"
        f'  where not tagged(m, "{tag}") and len(r) >= {int(tag != "types")}\n'
        f"  => let y = {made[tag]} tag m {tag} = [type(v) for v in results(y)]\n"
    )


_ANSWERS = ("types", "layouts", "is_accepted")
_PREAMBLE = """
op test.own(Tensor x) -> Tensor is pure gives type(x) strides strides(x)
def owned(x) = test.own(x) if is_tensor(x) else x  # a buffer that an operator may write
def bare(xs) = [reshaped(x, shape(x)) if is_tensor(x) else type(x) for x in xs]
"""


@functools.cache
def _rules():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "claims.rules")
        names = sorted(DESCRIBED)
        markers = (f"op {_marker(name)}(Any[] arguments, Any[] results) -> ()\n" for name in names)
        groups = ("".join(_rule(name, tag) for name in names) for tag in _ANSWERS)
        file.write_text(_PREAMBLE + "".join(markers) + "then\n".join(groups))
        return load_rules([str(file)])


def ask(name, calls):
    """Each call is its arguments as terms, and its actual types."""
    writer = GraphWriter("calls", exact_strides=True)

    def own(term):
        if isinstance(term, list):
            return list(map(own, term))
        return writer.add(Call("input"), "x", [term.type])[0] if isinstance(term, Value) else term

    for arguments, actual in calls:
        results = [type and Value("y", type) for type in actual or []]
        writer.add(Call(_marker(name), [own(arguments), own(results)]))
    writer.add_return()
    module = Source([writer]).module(_rules())
    _rules().rewrite(module, None, None)
    return [
        Claim(*call, tags.get("types"), tags.get("layouts"), "is_accepted" in tags)
        for call, tags in zip(
            calls, (node.tags for node in module.nodes("calls", [_marker(name)])), strict=True
        )
    ]


def as_term(argument, types):
    if isinstance(argument, list | tuple):
        return [as_term(item, types) for item in argument]
    is_value = isinstance(argument, torch.Tensor | torch.SymInt)
    return Value("x", types.of(argument)) if is_value else to_literal(argument)


def run(op, arguments):
    """The results in a list, or None if the kernel rejects the arguments."""
    schema = private.schema(op)
    named = dict(zip((p.name for p in schema.arguments), arguments, strict=True))
    # Python's bindings take a number for a tensor only in arithmetic, and the runtime everywhere.
    if op.__name__.split(".")[0] in ("eq", "ne", "lt", "le", "gt", "ge", "fmod", "remainder"):
        op = op.overloadpacket
    try:
        with torch.inference_mode(any(map(_is_inference, arguments))):
            results = op(**named)
        return private.tree_leaves(results) if schema.returns else []
    except REJECTIONS:
        return None


def is_expressible(case):
    try:
        as_term(case, Types())
    except Unsupported:
        return False
    return True


def _is_inference(argument):
    return torch.is_tensor(argument) and argument.is_inference()


def claims_for(name, cases):
    calls, types = [], Types()
    for case in cases:
        arguments, results = as_term(case, types), run(find_operator(name), case)
        calls.append((arguments, results and list(map(types.of, results))))
    return ask(name, calls)


def bare(type):
    return dataclasses.replace(type, strides=...) if isinstance(type, TensorType) else type


def agree(claimed, actual):
    """Strides may be unknown. Those of a dimension of size 1 mean nothing."""
    if not isinstance(claimed, TensorType) or not isinstance(actual, TensorType):
        return claimed == actual
    if bare(claimed) != bare(actual):
        return False
    if claimed.strides in (..., actual.strides) or 0 in actual.shape:
        return True
    if None in (claimed.strides, actual.strides):
        return False
    steps = zip(actual.shape, claimed.strides, actual.strides, strict=True)
    return all(size == 1 or a == b for size, a, b in steps)


def all_agree(claimed, actual):
    return len(claimed) == len(actual) and all(map(agree, claimed, actual))


def _shown(term):
    if isinstance(term, list):
        return f"[{', '.join(map(_shown, term))}]"
    return spell(term.type if isinstance(term, Value) else term)


def disagreements(name, claims, on_meta):
    """The meta function is slow, and is asked about that many of the calls that have a type."""
    for claim in claims:
        call = f"{name}({_shown(claim.arguments)[1:-1]})"
        if claim.actual is None:
            if claim.types is not None:
                yield f"{call} has a type, but the kernel rejects it"
            continue
        for said in filter(None, (claim.types, claim.layouts)):
            if not all_agree(said, claim.actual):
                yield f"{call} gives {_shown(claim.actual)}, not {_shown(said)}"
                break
        has_no_gradient = call.startswith("aten.silu(c64")
        if claim.layouts is not None and not claim.is_accepted and not has_no_gradient:
            yield f"{call} is valid, but the rule rejects it"
        if claim.types is not None and (on_meta := on_meta - 1) >= 0:
            meta = types_of_call(name, claim.arguments)
            if isinstance(meta, list) and name in META_HAS_OTHER_STRIDES:
                meta = claim.actual if all_agree(list(map(bare, meta)), claim.actual) else meta
            if not isinstance(meta, list) or not all_agree(claim.types, meta):
                yield f"{call} gives {_shown(meta)} by its meta function, not {_shown(claim.types)}"
