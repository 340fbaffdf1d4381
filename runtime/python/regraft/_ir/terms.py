"""The engine's terms as Python values, and their spelling in graph files."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from types import EllipsisType
from typing import Any


@dataclass(frozen=True)
class Word:
    """A declared type or literal, such as `f32`, `cuda:1` or `int<s0>`."""

    name: str
    parameters: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Size:
    """A symbolic size, such as `2*s0`."""

    text: str


@dataclass(frozen=True)
class GraphName:
    name: str


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: list[int | Size]
    device: str = "cpu"
    strides: list[int | Size] | EllipsisType | None = None


@dataclass(frozen=True)
class Value:
    name: str
    type: Word | TensorType | None


@dataclass(frozen=True)
class Node:
    op: str
    arguments: list[Any]
    results: list[Value]
    tags: dict[str, Any]
    in_backward: bool


def spell(term: object) -> str:
    match term:
        case None:
            return "none"
        case EllipsisType():
            return "?"
        case bool():
            return "true" if term else "false"
        case Integral():
            return repr(int(term))
        case Real():
            return repr(float(term))
        case str():
            return _quoted(term)
        case list() | tuple():
            return f"[{', '.join(map(spell, term))}]"
        case Value(name):
            return f"%{name}"
        case GraphName(name):
            return f"@{name}"
        case Size(text):
            return text
        case Word(name, parameters):
            return f"{name}<{spell(parameters)[1:-1]}>" if parameters else name
        case TensorType(dtype, shape, device, strides):
            place = "" if device == "cpu" else f"@{device}"
            steps = "" if strides is None else f" strides{spell(strides)}"
            return f"{dtype}{spell(shape)}{place}{steps}"
    raise TypeError(f"{term!r} is not a term")


def _quoted(text: str) -> str:
    def escaped(letter: str) -> str:
        if letter in '"\\':
            return "\\" + letter
        return f"\\x{ord(letter):02x}" if letter < " " else letter

    return '"' + "".join(map(escaped, text)) + '"'


_OPERATIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
}


def evaluate(size: int | Size, symbols: Mapping[str, Any]) -> Any:
    """The value of a size. Raises KeyError for a symbol that has none."""

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return symbols[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -visit(operand)
            case ast.BinOp(left, sign, right):
                return _OPERATIONS[type(sign)](visit(left), visit(right))
            case ast.Call(ast.Name(function), arguments):
                return _OPERATIONS[function](*map(visit, arguments))
        raise ValueError(f"{size} is not a size")

    return size if isinstance(size, int) else visit(ast.parse(size.text, mode="eval").body)


def values_in(terms: Sequence[object]) -> Iterator[Value]:
    for term in terms:
        if isinstance(term, Value):
            yield term
        elif isinstance(term, list):
            yield from values_in(term)
