"""Finds the result types of operators that have no type rule, by running them on fake tensors."""

from typing import Any

import torch

from regraft._compat import private
from regraft._compat.literals import from_word
from regraft._compat.signatures import call_operator, find_operator
from regraft._engine import evaluate
from regraft._fx.writer import Type, Types
from regraft._ir.terms import TensorType, Value, Word
from regraft._support.errors import Unsupported, first_line


def infer_types(types: Types, name: str, arguments: list[Any]) -> list[Type] | str | None:
    """The types, or why the operator rejects the arguments, or None if that cannot be told."""
    op = find_operator(name)
    if op is None or len(arguments) != len(private.schema(op).arguments):
        return None
    with private.fake_mode(), private.without_autocast():
        try:
            given = [fake_value(argument, types) for argument in arguments]
        except (KeyError, ValueError):
            return None
        try:
            results = call_operator(op, given)
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            return first_line(error)
    try:
        return [types.of(value) for value in results]
    except Unsupported as reason:
        return str(reason)


def fake_value(term: Any, types: Types) -> Any:
    match term:
        case list():
            return [fake_value(item, types) for item in term]
        case Word(name):
            return from_word(name)
        case Value(type=TensorType(dtype, shape, device, strides)):
            sizes = [evaluate(size, types.symbols) for size in shape]
            options = {"dtype": from_word(dtype), "device": device}
            if strides is ...:
                raise ValueError("the strides are unknown")
            if strides is None:
                return torch.empty(sizes, **options)
            return torch.empty_strided(
                sizes, [evaluate(s, types.symbols) for s in strides], **options
            )
        case Value(type=Word("int", [size])):
            return evaluate(size, types.symbols)
        case Value():
            raise ValueError("only the running program knows this number")
    return term
