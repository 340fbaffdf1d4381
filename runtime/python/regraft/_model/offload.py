"""Keeps parameters and optimizer state where the layout rules want them.

An offloaded tensor keeps its device, and only its storage lies elsewhere. So checkpoints, clipping
and all other code go on working with it.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from regraft._compat import private
from regraft._config.layouts import Layout
from regraft._distributed.collective_checker import CollectiveChecker, CollectiveFingerprint
from regraft._distributed.placement import local_part, padded_bytes
from regraft._model.aliases import spanned_bytes
from regraft._runtime import Relocation
from regraft._support.errors import Error

Parameters = Callable[[], dict[str, nn.Parameter]]

# Three chunks are in memory at once: one on its way in, one in work and one on its way out.
_CHUNKS, _MOST_CHUNK_BYTES, _MOST_IN_A_CHUNK = 32, 2**27, 32
_END_OF_STEP = CollectiveFingerprint("the end of the optimizer's step")


class OffloadManager:
    def __init__(self, folder: str, checker: CollectiveChecker) -> None:
        self.folder, self.checker, self.attached = folder, checker, False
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
        staying = _overlapping(named.values())  # they would part
        leaving = [
            p for name, p in named.items() if name in layout.offloaded and id(p) not in staying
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


def _overlapping(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The ids of those whose memory reaches into another's. An empty shard has none."""
    found: set[int] = set()
    reach, furthest = 0, 0
    parts = [(local_part(tensor), id(tensor)) for tensor in tensors]
    for start, end, key in sorted((*_extent(part), key) for part, key in parts if part.numel() > 0):
        if start < reach:
            found |= {key, furthest}
        reach, furthest = max((reach, furthest), (end, key))
    return found


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + spanned_bytes(tensor)


def _movable(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """This rank's parts. One in a larger buffer gets its own, as a storage moves whole."""
    parts = []
    for tensor in tensors:
        parts.append(part := local_part(tensor))
        if part.untyped_storage().nbytes() > padded_bytes(tensor):
            part.data = part.detach().clone()
    return parts


def _chunks(parameters: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """They are the same on all ranks, as an optimizer may communicate about a whole chunk."""
    sizes = list(map(padded_bytes, parameters))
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
    optimizer: Optimizer, offload_manager: OffloadManager, choose: Callable[[], set[int]]
) -> None:
    """`choose` gives the ids of the parameters whose state is offloaded."""
    update = _separable_step(optimizer)

    def step(self: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        _ChunkedStep(self, update, offload_manager, choose()).run()
        return loss

    private.replace_step(optimizer, step)
    offload_manager.attached = True


def _separable_step(optimizer: Optimizer) -> Callable[[Optimizer], object]:
    """Another optimizer may count its steps or take norms across parameters."""
    if (
        not isinstance(optimizer, Optimizer)
        or isinstance(optimizer, torch.optim.LBFGS)
        or not _is_defined_in(type(optimizer).step, "torch")
    ):
        raise Error(
            f"regraft.attach cannot step a {type(optimizer).__name__} in chunks: it takes the "
            "optimizers of torch.optim, except LBFGS"
        )
    if not _is_defined_in(optimizer.step, "torch", "regraft"):
        raise Error(
            "this optimizer's step has been replaced, which regraft.attach would undo: "
            "attach it first, or use its step hooks"
        )
    return private.step_without_hooks(optimizer)


def _is_defined_in(function: object, *packages: str) -> bool:
    """With all that it wraps. A wrapper's own `__module__` is often a copy."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return module.split(".")[0] in packages and (inner is None or _is_defined_in(inner, *packages))


class _ChunkedStep:
    """A chunk that cannot move is stepped where it lies, so a step is never left half done."""

    def __init__(
        self,
        optimizer: Optimizer,
        update: Callable[[Optimizer], object],
        offload_manager: OffloadManager,
        states: set[int],
    ) -> None:
        self._optimizer, self._update = optimizer, update
        self._folder, self._checker = offload_manager.folder, offload_manager.checker
        self._own, self._states = offload_manager.offloaded, states
        self._failure: Exception | None = None

    def run(self) -> None:
        groups = self._optimizer.param_groups
        due = {id(p): p for group in groups for p in group["params"] if p.grad is not None}
        away = self._own | self._states
        chunks = list(_chunks([p for key, p in due.items() if key in away]))
        arrivals = (self._start(chunk, None) for chunk in chunks)
        coming, leaving = next(arrivals, None), None
        self._step([p for key, p in due.items() if key not in away])
        for chunk in chunks:
            self._finish(coming)
            coming = next(arrivals, None)
            self._step(chunk)
            self._finish(leaving)
            leaving = self._start(chunk, self._folder)
        self._finish(leaving)
        if chunks:
            self._raise_any_failure()

    def _raise_any_failure(self) -> None:
        """On all ranks, or one alone would skip the rest of its loop."""
        if self._checker.announce(_END_OF_STEP, [self._failure is not None]) == [0]:
            return
        failures = self._checker.collect(
            "the report on offloading", self._failure and str(self._failure)
        )
        rank, cause = next(
            (rank, cause) for rank, cause in enumerate(failures) if cause is not None
        )
        raise Error(f"the step is complete, but on rank {rank}: {cause}") from self._failure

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

    def _start(self, chunk: Iterable[torch.Tensor], folder: str | None) -> Relocation | None:
        with self._noting_failure():
            return Relocation(self._tensors(chunk), folder)
        return None

    def _finish(self, relocation: Relocation | None) -> None:
        if relocation is not None:
            with self._noting_failure():
                relocation.finish()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (Error, RuntimeError, MemoryError) as error:
            self._failure = error
