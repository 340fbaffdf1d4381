"""The way out to FX: what it calls for one of the engine's operators, with which arguments."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from regraft._compat import private
from regraft._compat.signatures import find_operator

SYM_OPERATORS: dict[object, str] = {
    **{getattr(operator, name): name for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **{getattr(operator, name): name for name in ("pow", "truediv")},
    **{getattr(operator, name): name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{getattr(math, name): name for name in ("floor", "ceil", "trunc", "sqrt")},
    **{getattr(torch, f"sym_{name}"): name for name in ("min", "max", "float", "not", "sqrt")},
    operator.and_: "and",
    operator.or_: "or",
    torch.sym_int: "trunc",
}
_SYM_FUNCTIONS = {f"sym.{name}": target for target, name in reversed(SYM_OPERATORS.items())}
_SYM_FUNCTIONS["sym.trunc"] = torch.sym_int


def target_of(op: str) -> Any:
    """What an FX node calls for it, or None if PyTorch has no such operator."""
    return _SYM_FUNCTIONS.get(op) or (find_operator(op) if "." in op else None)


def fx_arguments(target: object, given: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From all arguments in the order of the signature, as tracing would have spelt them."""
    if not isinstance(target, private.Operator):
        return tuple(given), {}
    pairs = list(zip(private.schema(target).arguments, given, strict=True))
    named = {f.name: each for f, each in pairs if f.kwarg_only and not _is_default(f, each)}
    positional = [(formal, each) for formal, each in pairs if not formal.kwarg_only]
    while positional and _is_default(*positional[-1]):
        positional.pop()
    return tuple(each for _, each in positional), named


def _is_default(formal: private.SchemaArgument, given: object) -> bool:
    return formal.has_default_value() and repr(formal.default_value) == repr(given)
