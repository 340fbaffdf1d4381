"""The rules under test, and what is found out about each."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from regraft import _private
from regraft._engine import Module, Rules
from regraft._errors import Error
from regraft._oracle import infer_types
from regraft._outline import Rule
from regraft._rules import Declare, load_rules
from regraft._verify.compare import Difference
from regraft._writer import Types


@dataclass(frozen=True)
class Firing:
    rule: Rule
    graph: str
    root: str


@dataclass(frozen=True)
class Rewritten:
    module: Module
    firings: list[Firing]
    refusal: str
    """The first of a rule that never fired, if there was one."""


@dataclass
class Finding:
    graphs: int = 0
    """How many it fired in, whose results were compared."""
    worst: Difference = field(default_factory=Difference)
    note: str = ""
    """Where it went wrong, or else why it is unchecked."""
    counterexample: str = ""


class Subject:
    def __init__(
        self, sets: Sequence[str], options: Mapping[str, object], declarations: Declare
    ) -> None:
        self._sets, self.given, self._declare = list(sets), dict(options), declarations
        self.engine: Rules = load_rules(self._sets, options, declarations)
        self.rules = self.engine.outlines()

    def with_options(self, options: Mapping[str, object]) -> "Subject":
        return Subject(self._sets, self.given | dict(options), self._declare) if options else self

    def rewrite(
        self, name: str, text: str | bytes, limit: int | None = None, only: Rule | None = None
    ) -> Rewritten:
        """Types come from the rules' own annotations if they can, so that those are tested too."""
        number = only.number if only else None
        try:
            firings, refusal = self.engine.trace(
                module := self.engine.read(name, text), None, limit, number
            )
        except Error:
            oracle = functools.partial(infer_types, Types())
            with _private.FakeTensorMode():
                firings, refusal = self.engine.trace(
                    module := self.engine.read(name, text), oracle, limit, number
                )
        return Rewritten(
            module, [Firing(self.rules[n], graph, root) for n, graph, root in firings], refusal
        )
