"""The engine on its own. Nothing here imports PyTorch."""

import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regraft._engine import VERSION, Module, Rules
from regraft._ir.terms import Node
from regraft._support.errors import Diagnostic, Error
from regraft._support.installation import PACKAGE, torch_mismatch

RuleSets = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]
Declare = Callable[[str], str]
"""Gives the declaration of an operator that no rule file declares, or nothing."""

Outputs = list[list[float]]
"""The elements of each output, in a flat list."""

STANDARD_FOLDER = Path(os.environ.get("REGRAFT_RULES") or PACKAGE / "rules").resolve()


def set_names(rules: RuleSets) -> list[str]:
    """A `Path` is always a file, even one whose name has no dot."""
    given = [rules] if isinstance(rules, str | os.PathLike) else rules
    return [rule if isinstance(rule, str) else os.path.abspath(rule) for rule in given]


def option_texts(options: Mapping[str, object] | None) -> dict[str, str]:
    return {name: _option_text(value) for name, value in (options or {}).items()}


def _option_text(value: object) -> str:
    """A size may come as a float, as in `60e9`."""
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**62
    return f"{value:.0f}" if whole else str(value)


class Graph:
    """A verified graph, with the others of its file. It never changes. A `RuleSet` makes one."""

    def __init__(self, rules: Rules, module: Module, name: str) -> None:
        self._rules, self._module, self._name = rules, module, name

    @property
    def name(self) -> str:
        return self._name

    def nodes(self) -> list[Node]:
        """In execution order."""
        return self._module.nodes(self._name)

    def file(self) -> list["Graph"]:
        """All graphs of its file, in which a nested graph comes before those that name it."""
        return [Graph(self._rules, self._module, name) for name in self._module.graphs()]

    def text(self) -> str:
        """The whole file, in canonical form."""
        return self._module.text()

    def __str__(self) -> str:
        return self.text()


@dataclass(frozen=True)
class Firing:
    rule: str
    file: str
    """With `line`, where the rule stands."""
    line: int
    matched: list[Node]
    """The root comes first."""
    made: list[Node]


@dataclass(frozen=True)
class Rewritten:
    graph: Graph
    fired: dict[str, int]
    notes: tuple[Diagnostic, ...]
    """On rules that were always refused, and on those of a stage that no graph is at."""


class RuleSet:
    """Checked rules and their dialects. It never changes."""

    def __init__(
        self,
        sets: RuleSets = (),
        options: Mapping[str, object] | None = None,
        *,
        texts: Mapping[str, str] | None = None,
        functions: Mapping[str, Callable[..., object]] | None = None,
        standard_dialects: bool = True,
    ) -> None:
        """`sets` are names of standard sets, names in `texts`, or paths."""
        self._options = option_texts(options)
        self._natives = {name: _native(name, code) for name, code in (functions or {}).items()}
        self._engine = Rules(
            STANDARD_FOLDER,
            set_names(sets),
            self._options,
            _declare_registered if standard_dialects else lambda name: "",
            dict(texts or {}),
            self._natives,
            standard_dialects,
        )

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        return self._engine.warnings()

    def parse(self, text: str | bytes, name: str = "<graph>") -> Graph:
        """Gives the file's last graph. `name` stands for the file in diagnostics."""
        module = self._engine.read(name, text)
        return Graph(self._engine, module, module.graphs()[-1])

    def read(self, path: str | os.PathLike[str]) -> Graph:
        try:
            return self.parse(Path(path).read_bytes(), os.fspath(path))
        except OSError as error:
            raise Error(f"{path}: error: cannot read the file: {error.strerror}") from None

    def rewrite(
        self,
        graph: Graph,
        on_firing: Callable[[Firing], object] | None = None,
        evaluator: Callable[[Graph], Outputs | None] | None = None,
    ) -> Rewritten:
        """Rewrites a copy of the graph's whole file. An exception in `on_firing` cancels that.

        `evaluator` runs a graph of constants and one call, for rules that ask for `elements`."""
        if not isinstance(graph, Graph):
            raise TypeError(f"expected a Graph, from `parse` or `read`, not {type(graph).__name__}")
        own = graph if graph._rules is self._engine else self.parse(graph.text())
        observer = on_firing and (lambda *fields: on_firing(Firing(*fields)))

        def run(call: Module) -> Outputs | None:
            return evaluator(Graph(self._engine, call, call.graphs()[0])) if evaluator else None

        module, fired, notes = self._engine.rewritten(own._module, None, observer, evaluator=run)
        return Rewritten(Graph(self._engine, module, graph.name), fired, notes)


@functools.cache
def standard_dialects() -> RuleSet:
    return RuleSet()


def engine_of(rules: RuleSet) -> Rules:
    return rules._engine


def fingerprint(rules: RuleSet) -> bytes | None:
    """It changes with all that could change a rewrite. Nothing tells when a function has."""
    settings = repr((VERSION, sorted(rules._options.items()))).encode()
    return None if rules._natives else hashlib.sha256(settings + rules._engine.contents()).digest()


def _native(name: str, code: Callable[..., object]) -> tuple[int, Callable[[list[Any]], object]]:
    if not name.isidentifier():
        raise Error(f"{name!r} cannot be the name of a function")
    parameters = inspect.signature(code).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        raise Error(f"the function '{name}' must take a fixed number of arguments")
    arity = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
    return arity, lambda arguments: code(*arguments)


def _declare_registered(name: str) -> str:
    """Only a program that has imported PyTorch can have registered an operator with it."""
    if "torch" not in sys.modules or torch_mismatch():
        return ""
    from regraft._compat.signatures import declare_by_name

    return declare_by_name(name)
