"""The rules under test, and what is found out about each."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regraft._cli.run_graph import Setup, count_stages
from regraft._config.rule_set import Declare
from regraft._config.rules import load_rules
from regraft._engine import Module, Rules, spell
from regraft._fx.fake_types import types_of_call
from regraft._support.errors import Error
from regraft._verify.compare import Difference
from regraft._verify.outline import Rule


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
    later: Sequence[Module] = ()
    """A pipeline's stages after the first."""


@dataclass
class Finding:
    graphs: int = 0
    """How many it fired in, whose results were compared."""
    worst: Difference = field(default_factory=Difference)
    note: str = ""
    """Where it went wrong, or else why it is unchecked."""
    counterexample: str = ""

    def __add__(self, later: "Finding") -> "Finding":
        """The first proof that a rule is wrong stands, as does the first reason for no proof."""
        mine, theirs = ((each.worst, bool(each.note)) for each in (self, later))
        stands = self.worst.wrong or mine >= theirs
        return dataclasses.replace(self if stands else later, graphs=self.graphs + later.graphs)


class Subject:
    def __init__(
        self, sets: Sequence[str], options: Mapping[str, object], declarations: Declare
    ) -> None:
        self._sets, self.given, self._declare = list(sets), dict(options), declarations
        self.engine: Rules = load_rules(self._sets, options, declarations)
        self.rules = self.engine.outlines()

    def with_options(self, options: Mapping[str, object]) -> "Subject":
        return Subject(self._sets, self.given | dict(options), self._declare) if options else self

    def beside(self, name: str) -> "Subject":
        """Its own rules keep their numbers."""
        return Subject([*self._sets, name], self.given, self._declare)

    def counterexample(self, module: Module, setup: Setup) -> str:
        """The graph's text, after a comment with the flags that it goes wrong under."""
        words = []
        if setup.world > 1:
            words += ["--ranks", str(setup.world)]
        if setup.seed:
            words += ["--seed", str(setup.seed)]
        for symbol, size in setup.sizes.items():
            words += ["--size", f"{symbol}={size}"]
        for name, value in self.given.items():
            spelt = spell(value) if isinstance(value, bool) else str(value)
            if name != "world" and spelt.isprintable():
                words += ["-D", f"{name}={spelt}"]
        return (f"# Goes wrong with {shlex.join(words)}\n" if words else "") + module.text()

    def rewrite_stages(self, name: str, text: str | bytes) -> Rewritten:
        """For all ranks, with the firings of each stage."""
        first = self.rewrite(name, text)
        count = max((count_stages(first.module.nodes(g)) for g in first.module.graphs()), default=1)
        later = [self.with_options({"stage": s}).rewrite(name, text) for s in range(1, count)]
        firings = [firing for each in (first, *later) for firing in each.firings]
        return Rewritten(first.module, firings, first.refusal, [each.module for each in later])

    def rewrite(
        self, name: str, text: str | bytes, limit: int | None = None, only: Rule | None = None
    ) -> Rewritten:
        """Types come from the rules' own annotations if they can, so that those are tested too."""

        def attempt(oracle: Any) -> Rewritten:
            module = self.engine.read(name, text)
            found, refusal = self.engine.trace(module, oracle, limit, only.number if only else None)
            firings = [Firing(self.rules[number], graph, root) for number, graph, root in found]
            return Rewritten(module, firings, refusal)

        untyped: list[str] = []
        try:
            annotated = attempt(lambda op, arguments: untyped.append(op))
            if not (untyped and annotated.refusal):
                return annotated
        except Error:
            if not untyped:
                raise
        return attempt(types_of_call)
