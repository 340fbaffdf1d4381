"""The ranks of a mesh: the groups for their tensors, and the one for their announcements."""

import contextlib
import copy
import datetime
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from regraft import _runtime
from regraft._compat import private
from regraft._distributed.collective_checker import CollectiveChecker
from regraft._runtime import CommContext
from regraft._support.errors import Error, first_line

_TURNED = ("regraft_model", "regraft_data")

# All models of the same ranks share these, for as long as the user's group lives.
_twins: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup | None] = WeakKeyDictionary()
_checkers: WeakKeyDictionary[dist.ProcessGroup, CollectiveChecker] = WeakKeyDictionary()
_mesh_info: WeakKeyDictionary[dist.ProcessGroup, dict[str, "MeshInfo"]] = WeakKeyDictionary()


class MeshInfo:
    """Without a mesh, this process is alone."""

    def __init__(self, mesh: DeviceMesh | None, device: str = "cpu") -> None:
        self.device = device if mesh is None else mesh.device_type
        self.count = 1 if mesh is None else mesh.size()
        self.replicas = 1 if mesh is None else _replicas(mesh)
        self.shard_group = "all" if self.replicas == 1 else "shard"
        self.data_group = "all"
        self.model_ranks: tuple[int, ...] = ()
        """Those of this rank's last dimension."""
        self._alone: weakref.ref[dist.ProcessGroup] | None = None
        self.checker, self._names = CollectiveChecker(), {}
        self._direct: CommContext | None = None
        if mesh is not None:
            groups = _groups(mesh)
            self.model_ranks = tuple(dist.get_process_group_ranks(mesh.get_all_groups()[-1]))
            self.checker = _checker(groups["all"], self.device)
            if self.device == "cpu":
                groups = {role: _twin(g, self.device) or g for role, g in groups.items()}
            self._names = {role: str(group.group_name) for role, group in groups.items()}
        self.comm = self.new_comm()
        """For collectives that leave nothing behind."""

    def new_comm(self) -> CommContext:
        return CommContext(self._names, _thread_seed())

    def turned(self, mesh: DeviceMesh) -> DeviceMesh:
        """The mesh for parameters that are split along its last dimension. That one comes first, as
        a DTensor is divided in the order of its mesh, and each part is then sharded."""
        *data, model = mesh.get_all_groups()
        if not data:
            alone: Any = self._alone and self._alone()
            alone = alone or dist.new_group([dist.get_rank()], use_local_synchronization=True)
            data = [alone]
            self._alone = weakref.ref(data[0])
        ranks = mesh.mesh.reshape(self.replicas, -1).T.contiguous()
        turned = DeviceMesh.from_group([model, *data], self.device, ranks, mesh_dim_names=_TURNED)
        across = _mesh_info.setdefault(data[0], {})[key_of(turned)] = copy.copy(self)
        across.count, across.replicas = self.replicas, 1
        across.shard_group = across.data_group = "data"
        return turned

    def new_nccl_comm(self, mesh: DeviceMesh | None) -> CommContext:
        """One that calls NCCL itself. The first call communicates."""
        if mesh is None or self.device != "cuda":
            raise Error("the transport 'nccl' is for a process group on GPUs")
        if not hasattr(_runtime, "nccl_comm"):
            raise Error("the transport 'nccl' is not in this build of regraft, which found no NCCL")
        if self._direct is None:
            groups = _groups(mesh)
            timeout = private.timeout(groups["all"], self.device)
            self._direct = _runtime.nccl_comm(
                {role: _with_nccl_id(group) for role, group in groups.items()},
                f"cuda:{torch.cuda.current_device()}",
                timeout // datetime.timedelta(milliseconds=1),
            )
        return self._direct.sibling()


def _with_nccl_id(group: dist.ProcessGroup) -> tuple[bytes, int, int]:
    shared = [_runtime.nccl_unique_id() if group.rank() == 0 else b""]
    dist.broadcast_object_list(shared, group=group, group_src=0)
    return shared[0], group.size(), group.rank()


def _thread_seed() -> int | None:
    seed = os.environ.get("REGRAFT_STREAM_THREADS") or None
    if seed is not None and not (seed.isdecimal() and int(seed) < 2**64):
        raise Error(f"REGRAFT_STREAM_THREADS is a seed, which is a whole number, not '{seed}'")
    return None if seed is None else int(seed)


def mesh_info_of(mesh: DeviceMesh) -> MeshInfo:
    """The first call for a mesh's groups communicates."""
    known = _mesh_info.setdefault(mesh.get_all_groups()[-1], {})
    if (key := key_of(mesh)) not in known:
        known[key] = MeshInfo(mesh)
    return known[key]


def key_of(mesh: DeviceMesh) -> str:
    """Stands for the mesh where only text can, as in an operator's arguments."""
    kind = mesh.device_type + " turned" * (mesh.mesh_dim_names == _TURNED)
    return " ".join([kind, *(group.group_name for group in mesh.get_all_groups())])


def mesh_info_by_key(key: str) -> MeshInfo:
    return next(known[key] for known in reversed(list(_mesh_info.values())) if key in known)


def _replicas(mesh: DeviceMesh) -> int:
    return mesh.size() // mesh.size(mesh.ndim - 1)


def _groups(mesh: DeviceMesh) -> dict[str, dist.ProcessGroup]:
    """By the names that the comm dialect knows them by."""
    *replicate, shard = mesh.get_all_groups()
    if _replicas(mesh) == 1:
        return {"all": shard}
    everyone: Any = dist.group.WORLD
    if mesh.size() < everyone.size():
        everyone = dist.new_group(mesh.mesh.flatten().tolist(), use_local_synchronization=True)
    return {"all": everyone, "shard": shard, "replicate": replicate[0]}


def _checker(group: dist.ProcessGroup, device: str) -> CollectiveChecker:
    """On Gloo, an announcement does not wait for a GPU."""
    if group not in _checkers:
        twin = _twin(group, device)
        on_cpu = twin or "cpu:" in dist.get_backend_config(group)
        _checkers[group] = CollectiveChecker(
            twin or group, "cpu" if on_cpu else device, twin is not None
        )
    return _checkers[group]


def _twin(group: dist.ProcessGroup, device: str) -> dist.ProcessGroup | None:
    """Gloo's reader spins while another thread holds its connection. Where cores are few it first
    preempts that very thread, which costs a tenth of a step. A batch thread preempts none."""

    def make() -> dist.ProcessGroup | None:
        with contextlib.suppress(OSError):  # the threads that this one starts inherit it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            return private.gloo_twin(group, device)
        except RuntimeError as error:
            raise Error(
                "the ranks could not connect through Gloo, which regraft needs beside NCCL: set "
                "GLOO_SOCKET_IFNAME to a network interface on which they reach each other, as "
                f"NCCL_SOCKET_IFNAME is for NCCL ({first_line(error)})"
            ) from error

    if group not in _twins:
        with ThreadPoolExecutor(1) as thread:
            _twins[group] = thread.submit(make).result()
    return _twins[group]
