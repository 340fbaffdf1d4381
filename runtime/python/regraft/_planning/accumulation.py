"""What lasts from one step to the next under gradient accumulation: each rank's own sums of
gradients, and gathered weights.

Between backward passes a sum is its parameter's `grad`, as a DTensor that is `Partial`. So
`zero_grad` drops it, and whatever reads it gets the mean over the ranks.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import TypeGuard

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial

from regraft._compat import private
from regraft._distributed.placement import (
    is_partial,
    is_sharded,
    local_part,
    padded_rows,
    shard_position,
    stamp,
)
from regraft._runtime import CommContext
from regraft._support.errors import Error


class Accumulation:
    def __init__(
        self, comm: CommContext, parameters: Callable[[], dict[str, nn.Parameter]]
    ) -> None:
        self._comm, self._parameters = comm, parameters
        self._depth = 0
        self._used = False
        self._sums: dict[str, torch.Tensor] | None = None
        """During a backward pass, in which autograd must not add to them."""
        self._stamps: list[tuple[int, int]] = []

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._depth += 1
        self._used = True
        try:
            yield
        finally:
            self._depth -= 1
            self._comm.forget_gathered()

    def is_holding(self) -> bool:
        return self._depth > 0

    def begin_step(self) -> str | None:
        """The step's part in an accumulation, as the no_sync set names it."""
        if not self._used:
            return None
        self._sums = None  # any are from a backward pass that raised
        parameters = self._parameters().values()
        # A hook on a gradient must see each step's mean, as it does without no_sync.
        if self._depth == 0 or any(map(private.has_gradient_hooks, parameters)):
            return "finish" if any(_is_own_sum(p.grad) for p in parameters) else None
        return "hold"

    def notice_writes(self) -> None:
        """Before each graph, as what was gathered for an earlier one may be out of date."""
        if self._depth == 0:
            return
        if (stamps := list(map(stamp, self._parameters().values()))) != self._stamps:
            self._comm.forget_gathered()
            self._stamps = stamps

    @contextlib.contextmanager
    def lending_sums(
        self, held: Collection[str], finished: Collection[str], unused: Collection[str]
    ) -> Iterator[set[str]]:
        """Around a graph's backward, which adds to the sums of `held` and takes those of
        `finished`. It computes every gradient, also those of `unused` weights and those that this
        pass is not to accumulate. Gives the unused weights that have no sum either."""
        if not self._used:
            yield set(unused)
            return
        if self._sums is None:
            self._sums = {}
            private.after_backward(self._publish)
        parameters, sums = self._parameters(), self._sums
        fates = {name: private.fate_of_gradient(parameters[name]) for name in [*held, *finished]}
        if any(fates[name] == "returned" for name in held):
            raise Error(
                "inside regraft.no_sync, torch.autograd.grad cannot give a parameter's gradient"
            )
        wanted = [name for name, fate in fates.items() if fate == "accumulated"]
        for name, parameter in parameters.items():
            if (
                _is_own_sum(own := parameter.grad)
                and private.fate_of_gradient(parameter) == "accumulated"
            ):
                sums[name], parameter.grad = local_part(own), None
        lent = {name: sums.pop(name) for name in wanted if name in sums}
        without_gradient = set(unused) - lent.keys()
        self._comm.exchange_deferred(lent)
        del lent
        try:
            yield without_gradient
        finally:
            left = self._comm.exchange_deferred({})
        sums |= {name: left[name] for name in wanted if name in left.keys() - without_gradient}

    @torch.no_grad()
    @private.never_compiled
    def _publish(self) -> None:
        sums, self._sums = self._sums or {}, None
        parameters = self._parameters()
        for name, own in sums.items():
            parameter = parameters[name]
            if parameter.grad is not None:
                _add_mean(own, parameter.grad)
            if isinstance(parameter, DTensor):
                first = (p if p.is_shard() else Partial("avg") for p in parameter.placements[:-1])
                own = DTensor.from_local(own, parameter.device_mesh, [*first, Partial("avg")])
            parameter.grad = own


def _is_own_sum(gradient: torch.Tensor | None) -> TypeGuard[DTensor]:
    return isinstance(gradient, DTensor) and is_partial(gradient)


def _add_mean(own: torch.Tensor, mean: torch.Tensor) -> None:
    """Adds a gradient that is already averaged, so that averaging `own` later counts it once."""
    if not isinstance(mean, DTensor):
        own.add_(mean)
    elif not is_sharded(mean):
        own.add_(mean.to_local())
    else:
        rank, ranks = shard_position(mean.device_mesh)
        start = rank * padded_rows(len(own), ranks)
        own[start : start + len(mean.to_local())].add_(mean.to_local(), alpha=ranks)
