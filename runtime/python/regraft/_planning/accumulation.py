"""What lasts from one step to the next under gradient accumulation: each rank's own sums of
gradients, and gathered weights.

Between backward passes a sum is its parameter's `grad`, as a DTensor that is `Partial`. So
`zero_grad` drops it, and whatever reads it gets the mean over the ranks.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeGuard

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial

from regraft._compat import private
from regraft._distributed.placement import (
    divides,
    is_partial,
    is_sharded,
    local_part,
    padded_rows,
    part_shape,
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
        self._means: dict[str, torch.Tensor] = {}
        """What that pass has given in the ranks' turns, which all add up in the same order."""
        self._lenders: dict[int, dict[str, nn.Parameter]] = {}
        """All parameters, by the number of each pass in that one which has taken their sums."""
        self._publishing: Callable[[], object] = lambda: None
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
        self._sums, self._means = None, {}  # any are from a backward pass that raised
        if not self._used:
            return None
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
        sums, number = self.open_sums(), private.backward_pass()
        if is_first := number not in self._lenders:
            self._lenders[number] = self._parameters()
        parameters = self._lenders[number]
        fates = {name: private.fate_of_gradient(parameters[name]) for name in [*held, *finished]}
        if any(fates[name] == "returned" for name in held):
            raise Error(
                "inside regraft.no_sync, torch.autograd.grad cannot give a parameter's gradient"
            )
        wanted = [name for name, fate in fates.items() if fate == "accumulated"]
        for name, parameter in parameters.items() if is_first else ():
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

    @contextlib.contextmanager
    def lending_to_others(self, names: Collection[str]) -> Iterator[None]:
        """While this rank joins in another's backward, which takes the sums of these weights. Its
        own may be about to run, with sums lent to it, and must then get those back."""
        parameters, sums = self._parameters(), self.open_sums()
        for name in names:
            if _is_own_sum(own := parameters[name].grad):
                sums[name], parameters[name].grad = local_part(own), None
        waiting = self._comm.exchange_deferred({})
        lent = {name: own.pop(name) for own in (sums, waiting) for name in names if name in own}
        self._comm.exchange_deferred(lent)
        try:
            yield
        finally:
            self._comm.exchange_deferred(waiting)

    def add_means(self, means: Mapping[str, torch.Tensor]) -> None:
        self.open_sums()
        for name, mean in means.items():
            if self._means.setdefault(name, mean) is not mean:
                local_part(self._means[name]).add_(local_part(mean))

    def own_sums(self) -> list[str]:
        """The weights that still have one when an accumulation has ended."""
        if not self._used or self.is_holding():
            return []
        held = (name for name, p in self._parameters().items() if _is_own_sum(p.grad))
        return [*{*held, *(self._sums or ())}]

    def add_own_sums(self, names: Collection[str]) -> None:
        """Of zeros, where this rank has none."""
        parameters, sums = self._parameters(), self.open_sums()
        for name in names:
            if name not in sums and not _is_own_sum(parameters[name].grad):
                sums[name] = local_part(parameters[name]).new_zeros(part_shape(parameters[name]))

    def open_sums(self) -> dict[str, torch.Tensor]:
        """They last until the running backward pass has ended."""
        if self._sums is None or self._publishing() is None:
            self._sums, self._means, self._lenders = {}, {}, {}
            publish = functools.partial(self._publish)  # which autograd drops if the pass fails
            self._publishing = weakref.ref(publish)
            private.after_backward(publish)
        return self._sums

    @torch.no_grad()
    @private.never_compiled
    def _publish(self) -> None:
        sums, means, self._sums, self._means = self._sums or {}, self._means, None, {}
        parameters, self._lenders = self._parameters(), {}
        for name, mean in means.items():
            if (gradient := parameters[name].grad) is None:
                parameters[name].grad = mean
            elif _is_own_sum(gradient):
                _add_mean(local_part(gradient), mean)
            else:
                local_part(gradient).add_(local_part(mean))
        for name, own in sums.items():
            parameter = parameters[name]
            if parameter.grad is not None:
                _add_mean(own, parameter.grad)
            if isinstance(parameter, DTensor):
                first = (p if divides(p) else Partial("avg") for p in parameter.placements[:-1])
                mesh, placements = parameter.device_mesh, [*first, Partial("avg")]
                own = private.new_dtensor(DTensor, own, mesh, placements, parameter.shape)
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
