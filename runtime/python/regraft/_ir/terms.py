"""The engine's terms as Python values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any


@dataclass(frozen=True)
class Word:
    """A declared type or literal, such as `f32`, `cuda:1` or `int<s0>`."""

    name: str
    parameters: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Size:
    """A symbolic size, such as `2*s0`, or an unknown one, such as `?` or `?1`."""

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
class UnrankedType:
    """A tensor whose rank is not known, such as `f32[*]`."""

    dtype: str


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


def values_in(terms: Sequence[object]) -> Iterator[Value]:
    for term in terms:
        if isinstance(term, Value):
            yield term
        elif isinstance(term, list):
            yield from values_in(term)
