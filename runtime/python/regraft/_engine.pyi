from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from regraft._fx.derivatives import Derivatives
from regraft._ir.terms import Node, Size
from regraft._support.errors import Diagnostic
from regraft._verify.outline import Rule

Oracle: TypeAlias = Callable[[str, list[Any]], Sequence[object] | str | None]
Evaluator: TypeAlias = Callable[[Module], Sequence[object] | None]

VERSION: str

def spell(term: object, /) -> str:
    """As a graph file does."""

def evaluate(size: int | Size, symbols: Mapping[str, Any], /) -> Any:
    """Raises KeyError for a symbol that has no value."""

def size_text(bytes: int, /) -> str: ...
def find_declaration(name: str, text: str | bytes, op: str, /) -> str: ...

class Profile:
    hardware: dict[str, str]
    def __init__(self, name: str = ..., content: bytes = ..., /) -> None: ...

class GlobalMemoryStats:
    reserved: int
    weights: int
    pace: float
    def __init__(self, reserved: int, weights: int, pace: float, /) -> None: ...

class Conditions:
    def __init__(
        self,
        profile: Profile,
        stats: GlobalMemoryStats | None,
        sizes: dict[str, int],
        other_sizes: int | None,
        effort: float,
        /,
    ) -> None: ...

class Footprint: ...

class Interval:
    start: float
    seconds: float

class Moment:
    stall: Interval
    work: Interval
    link: Interval
    live_bytes: int

class PlannedAllocation:
    owner: int
    first: int
    last: int | None
    bytes: int
    buffer: bool

class Prediction:
    moments: list[Moment]
    allocations: list[PlannedAllocation]

class StepPlanner:
    def memory(
        self, effort: float, calls: list[Footprint], held: int, /
    ) -> tuple[int, GlobalMemoryStats]: ...
    def objection(self, effort: float, peak: int, /) -> str | None: ...
    def least_effort(
        self, lowest: float, calls: list[tuple[Module, Oracle, Conditions]], held: int, /
    ) -> float: ...

class Header:
    def __init__(self, name: str, stage: str | None, exact_strides: bool, /) -> None: ...

class Builder:
    def declare(self, line: str, /) -> None: ...
    def add(
        self,
        op: str,
        arguments: list[Any],
        named: dict[str, Any],
        types: list[Any] | None,
        names: list[str],
        tags: dict[str, Any],
        /,
    ) -> None: ...
    def last(self) -> Node: ...
    def gives_one_result(self, op: str, /) -> bool: ...
    def next_graph(self, header: Header, /) -> None: ...
    def finish(self) -> Module: ...

class Module:
    def copy(self) -> Module: ...
    def text(self) -> str: ...
    def graphs(self) -> list[str]: ...
    def nodes(self, graph: str, ops: Sequence[str] = ()) -> list[Node]: ...
    def lines(self, graph: str, /) -> list[str]: ...

class Rules:
    def __init__(
        self,
        standard_folder: Path,
        sets: list[str],
        options: dict[str, str],
        declare_operator: Callable[[str], str],
        texts: dict[str, str],
        natives: dict[str, tuple[int, Callable[[list[Any]], object]]],
        standard_dialects: bool,
        /,
    ) -> None: ...
    def read(self, name: str, text: str | bytes, /) -> Module: ...
    def rewrite(
        self,
        module: Module,
        layout: Module | None,
        oracle: Oracle | None,
        conditions: Conditions = ...,
        derivatives: Derivatives | None = None,
    ) -> tuple[dict[str, int], list[str]]: ...
    def rewritten(
        self,
        module: Module,
        oracle: Oracle | None,
        observer: Callable[..., object] | None,
        derivatives: Derivatives | None = None,
        evaluator: Evaluator | None = None,
    ) -> tuple[Module, dict[str, int], tuple[Diagnostic, ...]]: ...
    def contents(self) -> bytes: ...
    def footprint(self, module: Module, conditions: Conditions, /) -> Footprint: ...
    def plan(self, calls: list[tuple[Module, Conditions]], resident: int, /) -> Prediction: ...
    def signatures(self, module: Module, conditions: Conditions, /) -> list[str]: ...
    def trace(
        self,
        module: Module,
        oracle: Oracle | None,
        limit: int | None,
        only: int | None,
        evaluator: Evaluator | None = None,
        typer: Callable[[Module], list[str] | str | None] | None = None,
    ) -> tuple[list[tuple[int, str, str]], str]: ...
    def nearest_miss(self, module: Module, rule: int, /) -> tuple[int, str]: ...
    def outlines(self) -> list[Rule]: ...
    def options(self) -> dict[str, Any]: ...
    def heeds_effort(self) -> bool: ...
    def builder(self, first: Header, /) -> Builder: ...
    def step_planner(self, whole: Module, own: Module, /) -> StepPlanner: ...
    def warnings(self) -> tuple[Diagnostic, ...]: ...
    def rules_at(self, stage: str, /) -> list[str]: ...
    def declaration(
        self, op: str, /
    ) -> tuple[list[tuple[str, str, Any, bool]], list[str]] | None: ...
    def is_standard(self, op: str, /) -> bool: ...
