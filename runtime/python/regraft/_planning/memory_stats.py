"""How the ranks agree on the memory that a step needs, so that all plan the same collectives."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from regraft._compat import private
from regraft._distributed.collective_checker import Answer, CollectiveChecker, CollectiveFingerprint
from regraft._engine import GlobalMemoryStats
from regraft._support.errors import Error

_AGREEMENT = CollectiveFingerprint(
    "the agreement on memory, which a training step makes unless memory_budget is min"
)
_EARLY_AGREEMENT = CollectiveFingerprint("the agreement on memory before a whole step's graph")


class _Need(NamedTuple):
    peak: float = 0
    reserved: float = 0
    weights: float = 0
    pace: float = 0
    effort: float = 0


class MemoryAgreement:
    """The most that any rank has needed so far. Only `propose` and `settle` communicate."""

    def __init__(
        self,
        checker: CollectiveChecker,
        objection: Callable[[float, int], str | None],
        effort: float,
    ) -> None:
        """`objection` is what the rules have against an effort's peak."""
        self._checker, self._objection = checker, objection
        self._own = self._agreed = _Need(effort=effort)

    def effort(self) -> float:
        return self._agreed.effort

    def stats(self) -> tuple[int, int, float] | None:
        """A step that takes any effort to fit has nothing to spend."""
        if self.effort() > 0:
            return None
        return int(self._agreed.reserved), int(self._agreed.weights), self._agreed.pace

    def note(self, peak: int, stats: GlobalMemoryStats, effort: float) -> None:
        """Takes in a step of this rank, by its plans that spend nothing."""
        need = _Need(peak, stats.reserved, stats.weights, stats.pace, effort)
        self._own = _Need(*map(max, self._own, need))

    def propose(self, doubt: bool = False, is_optional: bool = False) -> Answer:
        fingerprint = _EARLY_AGREEMENT if is_optional else _AGREEMENT
        return self._checker.post(fingerprint, [doubt, *self._own], is_optional)

    def settle(self, proposal: Answer | None = None) -> bool:
        """Whether any rank has a doubt. Raises on all of them if one cannot keep the budget."""
        doubts, *figures = (proposal or self.propose()).maxima()
        need = _Need(*figures)
        if need != self._agreed and (objection := self._objection(need.effort, int(need.peak))):
            self._own = self._agreed  # smaller batches may go on
            raise Error(
                f"{objection}, and a step with a larger batch, or that finds earlier gradients, "
                "needs more"
            )
        self._own = self._agreed = need
        return doubts > 0


class Batches:
    """Remembers the largest inputs of each form. One that is no larger needs no more memory."""

    def __init__(self) -> None:
        self._largest: defaultdict[Hashable, list[Sequence[int]]] = defaultdict(list)

    def covers(self, form: Hashable, sizes: Sequence[int]) -> bool:
        return any(_within(sizes, known) for known in self._largest.get(form, ()))

    def add(self, form: Hashable, sizes: Sequence[int]) -> None:
        if not self.covers(form, sizes):
            others = [known for known in self._largest[form] if not _within(known, sizes)]
            self._largest[form] = [*others, sizes]


def describe_batch(arguments: object) -> tuple[Hashable, list[int]]:
    """The form of a call's arguments, and the sizes of their tensors."""
    form: list[Hashable] = []
    sizes: list[int] = []
    for leaf in private.tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor):
            form.append((leaf.dtype, leaf.dim(), leaf.requires_grad))
            sizes += leaf.shape
        elif leaf is None or isinstance(leaf, bool):
            form.append(leaf)
    return tuple(form), sizes


def _within(sizes: Sequence[int], bounds: Sequence[int]) -> bool:
    return all(map(operator.le, sizes, bounds))
