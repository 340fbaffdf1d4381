"""Checks whole rule sets on a graph, and finds the firing that changes its result."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence

from regraft._cli.run_graph import Setup, mesh_tags, outer_graphs, run_graph
from regraft._config.rules import check_placements
from regraft._distributed.local_ranks import Results
from regraft._engine import Module
from regraft._ir.terms import Node
from regraft._support.errors import Error, NoKernel, first_line
from regraft._verify.compare import (
    SHARE_OF_THE_LARGEST,
    Difference,
    compare,
    magnitude,
    tolerance_of,
)
from regraft._verify.excerpt import excerpts
from regraft._verify.gradients import compare_gradients
from regraft._verify.subject import Finding, Firing, Rewritten, Subject


class Trial:
    """One graph file, with the results that it gives as it is. Raises `Error` if it cannot run."""

    def __init__(self, subject: Subject, name: str, text: str | bytes, setup: Setup) -> None:
        self._subject, self._name, self._text = subject, name, text
        self.original = subject.engine.read(name, text)
        self._rewritten = subject.rewrite_stages(name, text)
        module = self._rewritten.module
        nodes = [node for graph in module.graphs() for node in module.nodes(graph)]
        filled = _promised(nodes) if subject.engine.options().get("loss_alone") else {}
        self._setup = dataclasses.replace(
            setup, comparable=True, mesh_tags=mesh_tags(nodes), filled=filled
        )
        self.firings = self._rewritten.firings
        self._expected = self._run(self.original) if self.firings else {}

    def difference(self) -> Difference:
        return self._compare(self._rewritten)

    def findings(self) -> dict[int, Finding]:
        """By rule: of all that fired if the result is right, else of the one at fault."""
        if not self.firings:
            return {}
        worst = self.difference()
        if not worst.wrong:
            self._check_placements()
            idle = Finding(note=f"{self._name} gives no finite number to compare")
            finding = Finding(1, worst) if self._gives_numbers() else idle
            return {firing.rule.number: finding for firing in self.firings}
        if self._rewritten.later:
            note = f" in {self._name}, or an earlier rule of its pipeline: regraft prove names it"
            return {self.firings[-1].rule.number: Finding(1, worst, note)}

        def after(count: int) -> Difference:
            return self._compare(self._subject.rewrite(self._name, self._text, limit=count))

        total = len(self.firings)
        count = bisect.bisect_left(range(total), True, lo=1, key=lambda n: after(n).wrong)
        firing = self.firings[count - 1]
        ranks = f" on {self._setup.world} ranks" * (self._setup.world > 1)
        note = f" in {self._name}{ranks}, from firing {count} of {total}, at {firing.root}"
        return {firing.rule.number: Finding(1, after(count), note, self._excerpt(firing))}

    def _gives_numbers(self) -> bool:
        """An input counts only if the graph has nothing else to show for its work."""
        results = [item for by_key in self._expected.values() for item in by_key.items()]
        made = [tensor for key, tensor in results if not key.startswith("input.")]
        return any(tensor.isfinite().any() for tensor in made or [t for _, t in results])

    def _check_placements(self) -> None:
        """The comparison averages a gradient that no rule does, and training would not."""
        try:
            for graph in self._rewritten.module.graphs():
                check_placements(self._rewritten.module.nodes(graph))
        except Error as error:
            raise Error(f"{self._name}: error: after rewriting, {error}") from None

    def _run(self, module: Module, later: Sequence[Module] = ()) -> dict[str, Results]:
        """By the words that say which graph and rank they are of."""
        names = outer_graphs(module)
        found = {}
        for name in names:
            graph = f"in graph '{name}', " if len(names) > 1 else ""
            for rank, results in enumerate(run_graph(module, name, self._setup, later)):
                found[graph + (f"on rank {rank}, " if self._setup.world > 1 else "")] = results
        return found

    def _compare(self, rewritten: Rewritten) -> Difference:
        try:
            actual = self._run(rewritten.module, rewritten.later)
        except NoKernel:
            raise
        except Error as error:
            return Difference.failure(f"the rewritten graph fails: {first_line(error)}")
        own = [t for firing in rewritten.firings if (t := firing.rule.tolerance) is not None]
        worst = Difference()
        for place, expected in self._expected.items():
            for key, tensor in expected.items():
                tolerance = max([tolerance_of(tensor.dtype), *own])
                scale = functools.partial(_least_scale, expected, key)
                found = compare(
                    place + key, tensor, actual[place][key], tolerance, scale, bool(own)
                )
                worst = max(worst, found)
        return worst if worst.wrong else max(worst, self._compare_gradients(rewritten.firings))

    def _compare_gradients(self, firings: list[Firing]) -> Difference:
        """As the forward stage leaves them. Later rules take the graph to be differentiated."""
        count = max((n for n, f in enumerate(firings, 1) if f.rule.stage == "forward"), default=0)
        rules = [firing.rule for firing in firings[:count]]
        if not rules or any(rule.changes_gradients for rule in rules):
            return Difference()
        module = self._subject.rewrite(self._name, self._text, limit=count).module
        own = max(rule.tolerance or 0 for rule in rules)
        return max(
            compare_gradients(self.original.nodes(name), module.nodes(name), self._setup, own)
            for name in sorted({firing.graph for firing in firings[:count]})
        )

    def _excerpt(self, firing: Firing) -> str:
        """The least of the graph around the firing that still goes wrong, perhaps all."""
        for text in excerpts(self.original, firing.graph, firing.root):
            try:
                trial = Trial(self._subject, self._name, text, self._setup)
            except Error:
                continue
            fires = any(other.rule is firing.rule for other in trial.firings)
            if fires and trial.difference().wrong:
                return self._subject.counterexample(trial.original, self._setup)
        return self._subject.counterexample(self.original, self._setup)


def _promised(nodes: Sequence[Node]) -> dict[str, float]:
    """Tangents as the option loss_alone has them."""
    tangents = [node for node in nodes if node.op == "input" and node.in_backward]
    marked = (node for node in tangents if node.tags.keys() & {"absent", "at_once"})
    return {node.results[0].name: 0.5 * ("at_once" in node.tags) for node in marked}


def _least_scale(results: Results, key: str) -> float:
    kind = key.partition(".")[0]
    return SHARE_OF_THE_LARGEST * magnitude(
        t for other, t in results.items() if other.startswith(kind)
    )
