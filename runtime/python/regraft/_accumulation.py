"""What lasts from one step to the next under gradient accumulation: each rank's own sums of
gradients, and gathered weights.

Between backward passes a sum is its parameter's `grad`, as a DTensor that is `Partial`. So
`zero_grad` drops it, and whatever reads it gets the mean over the ranks.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.optim.optimizer import register_optimizer_step_pre_hook

from regraft import _private
from regraft._placement import is_sharded, padded_rows, shard_position
from regraft._runtime import Endpoint


class Accumulation:
    def __init__(
        self, endpoint: Endpoint, parameters: Callable[[], dict[str, nn.Parameter]]
    ) -> None:
        self._endpoint, self._parameters = endpoint, parameters
        self._depth = 0
        self._used = self._lent = False
        self._versions: list[int] = []

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._depth += 1
        self._used = True
        # A fused optimizer leaves the versions of its parameters as they were.
        hook = register_optimizer_step_pre_hook(lambda *_: self._endpoint.forget_gathered())
        try:
            yield
        finally:
            hook.remove()
            self._depth -= 1
            self._endpoint.forget_gathered()

    def begin_step(self) -> str | None:
        """The step's part in an accumulation, as the no_sync set names it."""
        if not self._used:
            return None
        if self._lent:  # the last backward pass raised, and its sums are void
            self._endpoint.exchange_deferred({})
            self._lent = False
        parameters = self._parameters().values()
        if self._depth == 0:
            return "finish" if any(_is_own_sum(p.grad) for p in parameters) else None
        if (versions := [_private.version(p) for p in parameters]) != self._versions:
            self._endpoint.forget_gathered()
            self._versions = versions
        return "hold"

    def lend_sums(self) -> None:
        """Leaves the sums with the executor until the running backward pass ends."""
        if self._lent or not self._used:
            return
        self._lent = True
        sums = {}
        for name, parameter in self._parameters().items():
            if _is_own_sum(gradient := parameter.grad):
                sums[name] = gradient.to_local()  # type: ignore[union-attr]
                parameter.grad = None
        self._endpoint.exchange_deferred(sums)
        _private.after_backward(self._take_back)

    @torch.no_grad()
    def _take_back(self) -> None:
        self._lent = False
        parameters = self._parameters()
        for name, own in self._endpoint.exchange_deferred({}).items():
            parameter = parameters[name]
            if parameter.grad is not None:
                _add_mean(own, parameter.grad)
            if isinstance(parameter, DTensor):
                mesh = parameter.device_mesh
                own = DTensor.from_local(own, mesh, [Partial("avg")] * mesh.ndim)
            parameter.grad = own


def _is_own_sum(gradient: torch.Tensor | None) -> bool:
    return isinstance(gradient, DTensor) and gradient.placements[-1].is_partial()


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
