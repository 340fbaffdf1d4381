"""Finds the result types of calls that no type rule covers, by running them on fake tensors."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch

from regraft._compat import fakes, private
from regraft._compat.literals import from_word
from regraft._compat.signatures import call_operator, find_operator
from regraft._engine import evaluate
from regraft._fx.writer import Type, Types
from regraft._ir.terms import Node, Size, TensorType, Value, Word, values_in
from regraft._support.errors import Unsupported, first_line

Answer = list[Type] | str | None
"""The types, or why the operator rejects the arguments, or None if that cannot be told."""

_REJECTIONS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError, ArithmeticError)
_TAKES_NO_SYMBOLS = re.compile("symbolic s(hape|ize)s|only concrete integers")
_SYMBOL = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
_USUAL, _LARGE = 48, 15_015  # any number up to 16 divides their product


class _Guess(NamedTuple):
    """Stands for what only the running program knows."""

    numbers: dict[str, object]
    has_gaps: bool


# An answer counts if it is the same for all of these.
_GUESSES = (
    _Guess({"int": 1, "float": 0.5, "bool": True}, has_gaps=False),
    _Guess({"int": 0, "float": 0.0, "bool": False}, has_gaps=True),
    _Guess({"int": 1 << 20, "float": 1000.5, "bool": True}, has_gaps=True),
)


def types_of_call(name: str, arguments: list[Any]) -> Answer:
    """For a call in a graph file, with no trace behind it. There is one argument for each
    parameter, and an operand is a `Value` with its type."""
    symbols = sorted(set(_symbols_in(arguments)))

    if not symbols:
        with private.FakeTensorMode():
            return infer_types(Types(), name, arguments)

    usual = {symbol: _USUAL * (i + 1) for i, symbol in enumerate(symbols)}
    found, guards = _with_symbols(name, arguments, usual)
    if not guards:
        return found
    # The meta function has branched on sizes, and must agree where it takes the other branches.
    large = {symbol: size * _LARGE for symbol, size in usual.items()}
    small = {symbol: 2 + i for i, symbol in enumerate(reversed(symbols))}
    if not isinstance(found, list) or any(g.is_Equality and not _holds(g, large) for g in guards):
        return None
    for examples in (large, small):
        if not all(_holds(guard, examples) for guard in guards):
            other, _ = _with_symbols(name, arguments, examples)
            if isinstance(other, str):
                continue
            if other is None or len(other) != len(found):
                return None
            ours, theirs = ([_at(examples, type) for type in each] for each in (found, other))
            if list(map(_without_strides, ours)) != list(map(_without_strides, theirs)):
                return None
            found = found if ours == theirs else list(map(_without_strides, found))
    return found


def _at(sizes: dict[str, int], type: Type) -> Type:
    match type:
        case TensorType(dtype, shape, device, strides):
            steps = [evaluate(s, sizes) for s in strides] if isinstance(strides, list) else strides
            return TensorType(dtype, [evaluate(size, sizes) for size in shape], device, steps)
        case Word(name, parameters):
            return Word(name, [evaluate(size, sizes) for size in parameters])
    return None


def _with_symbols(
    name: str, arguments: list[Any], examples: dict[str, int]
) -> tuple[Answer, list[sympy.Basic]]:
    """The answer for sizes like the examples, and what it assumes of them."""
    sizes = fakes.SymbolicSizes()
    types = Types({symbol: sizes.size(example) for symbol, example in examples.items()})
    with sizes.mode:
        found = infer_types(types, name, arguments)
    if len(types.names) > len(examples) or any(map(sizes.is_constant, types.names)):
        return None, []
    named = {theirs: _symbol(ours) for theirs, ours in types.names.items()}
    return found, [guard.xreplace(named) for guard in sizes.guards()]


def _symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def _holds(guard: sympy.Basic, sizes: dict[str, int]) -> bool:
    return bool(guard.xreplace({_symbol(s): sympy.Integer(n) for s, n in sizes.items()}))


def infer_types(types: Types, name: str, arguments: list[Any]) -> Answer:
    """In the fake mode of the graph that `types` belongs to."""
    op = find_operator(name) if "." in name else None
    if op is None or len(arguments) != len(private.schema(op).arguments):
        return None
    operands = [value.type for value in values_in(arguments)]
    has_strides = all(getattr(type, "strides", None) is not ... for type in operands)
    is_known = has_strides and not any(isinstance(t, Word) and not t.parameters for t in operands)
    with private.fake_mode(), private.without_autocast(), fakes.as_traced(), fakes.quietly():
        answers = [_run(op, arguments, types, g) for g in _GUESSES[: 1 if is_known else None]]
    if not has_strides:
        answers = [list(map(_without_strides, a)) if isinstance(a, list) else a for a in answers]
    if all(isinstance(answer, str) for answer in answers):
        return answers[0]
    return answers[0] if answers.count(answers[0]) == len(answers) else None


def changed_by_autocast(types: Types, calls: Iterable[Node]) -> list[Node]:
    """The calls to which the present autocast would give other dtypes than their graph says, as a
    new one is typed without it. Also in that fake mode."""
    if not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return []

    def dtypes(found: Iterable[object]) -> tuple[str, ...]:
        return tuple(type.dtype for type in found if isinstance(type, TensorType))

    known: dict[object, Answer] = {}
    changed = []
    for call in calls:
        if "." not in call.op or (op := find_operator(call.op)) is None:
            continue
        said = dtypes(value.type for value in call.results)
        if (key := (op, said, dtypes(v.type for v in values_in(call.arguments)))) not in known:
            with private.fake_mode(), fakes.quietly():
                known[key] = _run(op, call.arguments, types, _GUESSES[0])
        if (found := known[key]) is not None and (isinstance(found, str) or dtypes(found) != said):
            changed.append(call)
    return changed


def _run(op: private.Operator, arguments: list[Any], types: Types, guess: _Guess) -> Answer:
    try:
        given = [fake_value(argument, types, guess) for argument in arguments]
    except (KeyError, ValueError, RuntimeError):
        return None
    try:
        results = _call(op, given)
    except (*fakes.NEEDS_ELEMENTS, *fakes.HAS_NO_META):
        return None
    except _REJECTIONS as error:
        return None if _TAKES_NO_SYMBOLS.search(str(error)) else first_line(error)
    try:
        return [types.of(value) for value in results]
    except Unsupported as reason:
        return str(reason)


def _call(op: private.Operator, arguments: list[Any]) -> list[Any]:
    """An elementwise kernel takes a number for a tensor, but its binding only in arithmetic."""
    formal = private.schema(op).arguments
    operands = {i: arguments[i] for i, p in enumerate(formal) if str(p.real_type) == "Tensor"}
    like = next((x for x in reversed(operands.values()) if isinstance(x, torch.Tensor)), None)
    try:
        return call_operator(op, arguments)
    except RuntimeError as error:
        is_elementwise = like is not None and torch.Tag.pointwise in op.tags
        if not is_elementwise or "a value of type 'Tensor'" not in str(error):
            raise
    assert like is not None
    wrapped = {
        i: torch.empty([], dtype=torch.result_type(like, each))  # it must not widen the result
        for i, each in operands.items()
        if isinstance(each, int | float | torch.SymInt)
    }
    return call_operator(op, [wrapped.get(i, each) for i, each in enumerate(arguments)])


def fake_value(term: Any, types: Types, guess: _Guess | None = None) -> Any:
    """Raises `KeyError` or `ValueError` for what the graph does not tell, if there is no guess."""
    match term:
        case list():
            return [fake_value(item, types, guess) for item in term]
        case Word(name):
            return from_word(name)
        case Size() as size:
            return evaluate(size, types.symbols)
        case Value(type=TensorType() as type):
            return _fake_tensor(type, types, guess)
        case Value(type=Word("int", [size])):
            return evaluate(size, types.symbols)
        case Value(type=Word(kind)) if guess is not None:
            return guess.numbers[kind]
        case Value(type=None):
            return None
        case Value():
            raise ValueError("only the running program knows this number")
    return term


def _fake_tensor(type: TensorType, types: Types, guess: _Guess | None) -> torch.Tensor:
    sizes = [evaluate(size, types.symbols) for size in type.shape]
    options = {"dtype": from_word(type.dtype), "device": type.device}
    if isinstance(type.strides, list):
        strides = [evaluate(stride, types.symbols) for stride in type.strides]
        return torch.empty_strided(sizes, strides, **options)
    if type.strides is None or (guess is not None and not guess.has_gaps):
        return torch.empty(sizes, **options)
    if guess is None:
        raise ValueError("the strides are unknown")
    backwards = torch.empty([*reversed(sizes), 2], **options).select(-1, 0)
    return backwards.permute(list(reversed(range(len(sizes)))))


def _without_strides(type: Type) -> Type:
    if isinstance(type, TensorType) and type.shape:
        return dataclasses.replace(type, strides=...)
    return type


def _symbols_in(term: object) -> Iterator[str]:
    match term:
        case Size(text):
            yield from _SYMBOL.findall(text)
        case list():
            for item in term:
                yield from _symbols_in(item)
        case Value(type=type):
            yield from _symbols_in(type)
        case TensorType(shape=shape, strides=strides):
            yield from _symbols_in([shape, strides])
        case Word(parameters=parameters):
            yield from _symbols_in(parameters)
