"""The ranks of a mesh: their groups, and the small messages by which they agree."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from regraft import _private
from regraft._errors import Error
from regraft._runtime import Endpoint


class Peers:
    """Without a mesh, this process is alone."""

    def __init__(self, mesh: DeviceMesh | None, device: str = "cpu") -> None:
        self._mesh = mesh
        self.device = device if mesh is None else mesh.device_type
        self.count = 1 if mesh is None else mesh.size()
        self.endpoint = Endpoint({} if mesh is None else _group_names(mesh))

    def maximum(self, numbers: Sequence[float]) -> list[float]:
        if self.count == 1:
            return list(numbers)
        sent = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        for group in self._groups():
            dist.all_reduce(sent, dist.ReduceOp.MAX, group)
        return sent.tolist()

    def collect(self, own: Any) -> list[Any]:
        """Each rank's object, in the same order on all."""
        collected = [own]
        for group in self._groups():
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, collected, group)
            collected = [item for part in parts for item in part]
        return collected

    def on_first[T](self, work: Callable[[], T]) -> T:
        """Only the first rank does the work. All get its result, or raise its `Error`."""
        outcome: T | Error | None = None
        if not any(group.rank() for group in self._groups()):
            try:
                outcome = work()
            except Error as error:
                outcome = error
        if isinstance(shared := self.collect(outcome)[0], Error):
            raise shared
        return shared  # type: ignore[no-any-return]

    def _groups(self) -> list[dist.ProcessGroup]:
        return [] if self._mesh is None else self._mesh.get_all_groups()


def replicas_of(mesh: DeviceMesh | None) -> int:
    return 1 if mesh is None else mesh.size() // mesh.size(mesh.ndim - 1)


def _group_names(mesh: DeviceMesh) -> dict[str, str]:
    """By the names that the comm dialect knows them by."""
    *replicate, shard = mesh.get_all_groups()
    groups = {"all": shard}
    if replicas_of(mesh) > 1:
        everyone: Any = dist.group.WORLD
        if mesh.size() < everyone.size():
            everyone = dist.new_group(mesh.mesh.flatten().tolist(), use_local_synchronization=True)
        groups = {"all": everyone, "shard": shard, "replicate": replicate[0]}
    if mesh.device_type == "cpu":
        groups = {role: _in_the_background(group) for role, group in groups.items()}
    return {role: group.group_name for role, group in groups.items()}


def _in_the_background(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Gloo's reader spins while another thread holds its connection. Where cores are few it first
    preempts that very thread, which costs a tenth of a step. A batch thread preempts none."""

    def make() -> dist.ProcessGroup | None:
        with contextlib.suppress(OSError):  # the threads that this one starts inherit it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return _private.gloo_twin(group)

    if group not in _twins:
        with ThreadPoolExecutor(1) as thread:
            _twins[group] = thread.submit(make).result()
    return _twins[group] or group


_twins: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup | None] = WeakKeyDictionary()
