"""One call, from FX's spelling to the engine's and back. Every import and export goes this way."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from regraft._compat import private
from regraft._compat.literals import to_literal
from regraft._compat.signatures import find_operator
from regraft._fx.writer import Call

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


def to_term(argument: object, value_of: Callable[[Node], Any]) -> Any:
    if isinstance(argument, Node):
        return value_of(argument)
    if isinstance(argument, list | tuple):
        return [to_term(item, value_of) for item in argument]
    return to_literal(argument)


def call_of(op: str, node: Node, value_of: Callable[[Node], Any]) -> Call:
    """Spells out the lists that a schema such as `int[2] stride` lets one number stand for."""
    target = node.target
    formals = private.schema(target).arguments if isinstance(target, private.Operator) else []
    lengths = {formal.name: private.fixed_length(formal) for formal in formals}

    def full(name: str | None, argument: object) -> Any:
        given, length = to_term(argument, value_of), lengths.get(name or "")
        return [given] * length if length and not isinstance(given, list | None) else given

    names = iter(lengths)
    positional = [full(next(names, None), argument) for argument in node.args]
    return Call(op, positional, {name: full(name, given) for name, given in node.kwargs.items()})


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
