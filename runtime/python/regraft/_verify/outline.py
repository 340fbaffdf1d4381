"""A rule as data: what a graph must look like for its pattern to match.

A match fills numbered slots. Slot 0 is the root, and each constraint is about one slot.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from regraft._config.rule_set import RuleSet, engine_of
from regraft._support.errors import Error

ROOT = 0


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    is_list: bool = False
    optional: bool = False
    default: Any = ...
    """`...` where there is none."""


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: list[Parameter]
    results: list[str]


@dataclass(frozen=True)
class Call:
    """The slot is a result of a call, whose arguments are in the slots from `first`."""

    slot: int
    op: Signature
    result: int | None
    first: int


@dataclass(frozen=True)
class Items:
    """The slot is a list, whose first items are in the slots from `first`."""

    slot: int
    first: int
    count: int
    open: bool


@dataclass(frozen=True)
class Literal:
    slot: int
    term: Any


@dataclass(frozen=True)
class Same:
    slot: int
    other: int


@dataclass(frozen=True)
class Choice:
    slot: int
    branches: list[list["Constraint"]]


Constraint = Call | Items | Literal | Same | Choice


@dataclass(frozen=True)
class Rule:
    number: int
    name: str
    place: str
    constraints: list[Constraint]
    literals: list[Any]
    """All that it mentions, the values of options too."""
    options: set[str]
    tolerance: float | None
    """Its own, if it is approximate."""
    edits: bool
    """It does more than set tags and raise errors."""
    collective: bool
    raises: bool
    """It means to stop rewriting on some graphs."""
    stage: str
    changes_gradients: bool
    """It means to give other gradients."""

    @property
    def keeps_gradients(self) -> bool:
        """It runs before differentiation, and claims that this gives the same."""
        return self.stage == "forward" and not self.changes_gradients


def is_about_onnx(names: Sequence[str], options: Mapping[str, object]) -> bool:
    """Whether a model is among these sets and graphs, or else a rule that matches ONNX's calls."""
    if any(name.lower().endswith(".onnx") for name in names):
        return True
    try:
        rules = engine_of(RuleSet(names, options)).outlines()
    except Error:  # there is a graph among them, or they name operators that are yet to be imported
        return False
    return any(_matches_onnx(rule.constraints) for rule in rules)


def _matches_onnx(constraints: Sequence[Constraint]) -> bool:
    return any(
        any(map(_matches_onnx, each.branches))
        if isinstance(each, Choice)
        else isinstance(each, Call) and each.op.name.startswith("onnx.")
        for each in constraints
    )
