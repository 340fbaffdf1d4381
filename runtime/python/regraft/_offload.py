"""Keeps parameters and optimizer state where the layout rules want them.

An offloaded tensor keeps its device, and only its storage lies elsewhere. So checkpoints, clipping
and all other code go on working with it.
"""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from regraft import _private
from regraft._errors import Error
from regraft._layouts import Layout
from regraft._placement import local_part, padded_bytes
from regraft._runtime import Relocation

Parameters = Callable[[], dict[str, nn.Parameter]]

# Three chunks are in memory at once: one on its way in, one in work and one on its way out.
_CHUNKS, _MOST_CHUNK_BYTES, _MOST_IN_A_CHUNK = 32, 2**27, 32


class Residence:
    def __init__(self, folder: str) -> None:
        self.folder, self.attached = folder, False
        self.offloaded: set[int] = set()
        """The ids of those parameters."""
        self._layout: Layout | None = None

    def arrange(self, layout: Layout, parameters: Parameters) -> None:
        """The effort never falls, so no parameter has to come back."""
        if layout is self._layout or not layout.offloaded:
            return
        named = parameters()
        if any(parameter.is_meta for parameter in named.values()):
            return
        # Two parameters in one place would part, so they stay.
        places = Counter(local_part(parameter).data_ptr() for parameter in named.values())
        leaving = [
            p
            for name, p in named.items()
            if name in layout.offloaded and places[local_part(p).data_ptr()] == 1
        ]
        for chunk in _chunks(leaving):
            Relocation(_movable(chunk), self.folder).finish()
            self.offloaded.update(map(id, chunk))
        self._layout = layout

    def expect_optimizer(self, layout: Layout) -> None:
        if layout.state_offloaded and not self.attached:
            self.attached = True
            warnings.warn(
                "the budget needs the optimizer's state offloaded, and it stays in memory "
                "until you call regraft.attach(model, optimizer)",
                stacklevel=1,
            )


def _movable(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """This rank's parts. One in a larger buffer gets its own, as a storage moves whole."""
    parts = []
    for tensor in tensors:
        parts.append(part := local_part(tensor))
        if part.untyped_storage().nbytes() > padded_bytes(tensor):
            part.data = part.detach().clone()
    return parts


def _chunks(parameters: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    sizes = [local_part(parameter).nbytes for parameter in parameters]
    room = min(sum(sizes) / _CHUNKS, _MOST_CHUNK_BYTES)
    chunk: list[torch.Tensor] = []
    held = 0
    for parameter, size in zip(parameters, sizes, strict=True):
        if chunk and (held + size > room or len(chunk) == _MOST_IN_A_CHUNK):
            yield chunk
            chunk, held = [], 0
        chunk.append(parameter)
        held += size
    if chunk:
        yield chunk


def step_in_chunks(
    optimizer: Optimizer, residence: Residence, choose: Callable[[], set[int]]
) -> None:
    """`choose` gives the ids of the parameters whose state is offloaded."""
    update = _separable_step(optimizer)

    def step(self: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        _ChunkedStep(self, update, residence.folder, residence.offloaded, choose()).run()
        return loss

    _private.replace_step(optimizer, step)
    residence.attached = True


def _separable_step(optimizer: Optimizer) -> Callable[[Optimizer], object]:
    """Another optimizer may count its steps or take norms across parameters."""
    step = type(optimizer).step if isinstance(optimizer, Optimizer) else None
    if (
        step is None
        or not step.__module__.startswith("torch.optim.")
        or isinstance(optimizer, torch.optim.LBFGS)
    ):
        raise Error(
            f"regraft.attach cannot step a {type(optimizer).__name__} in chunks: it takes the "
            "optimizers of torch.optim, except LBFGS"
        )
    return _private.step_without_hooks(optimizer)


class _ChunkedStep:
    def __init__(
        self,
        optimizer: Optimizer,
        update: Callable[[Optimizer], object],
        folder: str,
        own: set[int],
        states: set[int],
    ) -> None:
        self._optimizer, self._update, self._folder = optimizer, update, folder
        self._own, self._states = own, states
        self._failure: Error | None = None

    def run(self) -> None:
        """A chunk that cannot leave stays in memory, and that is told when the step is done."""
        groups = self._optimizer.param_groups
        due = [p for group in groups for p in group["params"] if p.grad is not None]
        away = self._own | self._states
        chunks = list(_chunks([p for p in due if id(p) in away]))
        arrivals = (Relocation(self._tensors(chunk), None) for chunk in chunks)
        coming, leaving = next(arrivals, None), None
        self._step([p for p in due if id(p) not in away])
        for chunk in chunks:
            assert coming is not None
            coming.finish()
            coming = next(arrivals, None)
            self._step(chunk)
            self._see_off(leaving)
            leaving = Relocation(self._tensors(chunk), self._folder)
        self._see_off(leaving)
        if self._failure is not None:
            raise self._failure

    def _tensors(self, chunk: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        states = (self._optimizer.state.get(p, {}).values() for p in chunk if id(p) in self._states)
        held = [t for t in itertools.chain(*states) if isinstance(t, torch.Tensor) and t.dim() > 0]
        return _movable([*held, *(p for p in chunk if id(p) in self._own)])

    def _step(self, chunk: Sequence[torch.Tensor]) -> None:
        groups, wanted = self._optimizer.param_groups, set(map(id, chunk))
        narrowed = ({**g, "params": [p for p in g["params"] if id(p) in wanted]} for g in groups)
        self._optimizer.param_groups = [group for group in narrowed if group["params"]]
        try:
            self._update(self._optimizer)
        finally:
            self._optimizer.param_groups = groups

    def _see_off(self, leaving: Relocation | None) -> None:
        try:
            if leaving is not None:
                leaving.finish()
        except Error as error:
            self._failure = error
