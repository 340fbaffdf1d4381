"""The ranks of a mesh: the groups for their tensors, and the one for their announcements."""

import contextlib
import datetime
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from regraft import _runtime
from regraft._compat import private
from regraft._distributed.axes import NAMES, Axes, Groups
from regraft._distributed.collective_checker import CollectiveChecker
from regraft._distributed.placement import STAGES
from regraft._runtime import CommContext
from regraft._support.errors import Error, first_line

# All models of the same ranks share these, for as long as the user's group lives.
_twins: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup | None] = WeakKeyDictionary()
_checkers: WeakKeyDictionary[dist.ProcessGroup, CollectiveChecker] = WeakKeyDictionary()
_meshes: WeakKeyDictionary[dist.ProcessGroup, dict[object, "Spread"]] = WeakKeyDictionary()


class MeshInfo:
    """Without a mesh, this process is alone."""

    def __init__(self, mesh: DeviceMesh | None, device: str = "cpu") -> None:
        self.has_mesh = mesh is not None
        self.device = device if mesh is None else mesh.device_type
        self.axes = Axes.unnamed(1) if mesh is None else axes_of(mesh)
        self.count = self.axes.size()
        self._ranks = torch.tensor([0], device="cpu") if mesh is None else mesh.mesh
        self._groups = WeakValueDictionary[tuple[str, ...], dist.ProcessGroup]()
        """By the axes that they span."""
        self._direct: CommContext | None = None
        self.checker = CollectiveChecker()
        if mesh is not None:
            self._groups |= zip(zip(self.axes.names), mesh.get_all_groups(), strict=True)
            self.checker = _checker(self._group("all"), self.device)
        self.comm = self.new_comm()
        """For collectives that leave nothing behind."""

    def members(self, group: str) -> tuple[int, ...]:
        """Those of this rank's."""
        rank = dist.get_rank() if self.has_mesh else 0
        return tuple(self.axes.members(self._ranks, rank, group))

    def stage(self) -> int:
        """This rank's place along the axis pp."""
        return self.members("pp").index(dist.get_rank()) if "pp" in self.axes.names else 0

    def groups(self, group: str) -> list[list[int]]:
        """All ranks, by those that differ only along the group's axes."""
        return sorted(self.axes.arranged(self._ranks, self.axes.outside(group), group).tolist())

    def new_comm(self) -> CommContext:
        groups = self._by_name()
        if self.device == "cpu":
            groups = {name: _twin(group, "cpu") or group for name, group in groups.items()}
        made = CommContext({name: str(g.group_name) for name, g in groups.items()}, _thread_seed())
        made.axes = list(self.axes.names)
        return made

    def mesh_for_parameters(self, mesh: DeviceMesh, groups: Groups) -> DeviceMesh:
        """Makes the process groups that such parameters need. A DTensor is divided in the order of
        its mesh, so the axes of the split come first, and those of the shards last, as one."""
        axes, known = self.axes, len(self._groups)
        if axes.outside(groups.data, groups.shard):
            raise Error(f'a part of a split weight cannot be sharded over "{groups.shard}"')
        split, stage = axes.outside(groups.data), axes.outside(groups.stages)
        data, shard = (axes.outside(groups.stages, group) for group in (groups.data, groups.shard))
        copies = axes.outside(shard, data)
        for group in (data, shard, copies, axes.outside(shard), stage, axes.outside(shard, stage)):
            if axes.span(group):
                self._group(group)
        if len(self._groups) > known:
            self.comm, self._direct = self.new_comm(), None
        if data == "all" and axes.span(shard) == axes.names[-1:]:
            return mesh
        roles = {"regraft_model": split, STAGES: groups.stages, "regraft_copies": copies}
        roles = {name: group for name, group in roles.items() if group}
        roles["regraft_data"] = shard
        ranks = axes.arranged(self._ranks, *roles.values()).contiguous()
        own = list(map(self._group, roles.values()))
        made = DeviceMesh.from_group(
            own if len(own) > 1 else own[0], self.device, ranks, mesh_dim_names=tuple(roles)
        )
        _meshes.setdefault(own[-1], {})[_key(made)] = Spread(self, data, shard, split)
        return made

    def new_nccl_comm(self) -> CommContext:
        """One that calls NCCL itself. The first call communicates."""
        if not self.has_mesh or self.device != "cuda":
            raise Error("the transport 'nccl' is for a process group on GPUs")
        if not hasattr(_runtime, "nccl_comm"):
            raise Error("the transport 'nccl' is not in this build of regraft, which found no NCCL")
        if self._direct is None:
            timeout = private.timeout(self._group("all"), self.device)
            self._direct = _runtime.nccl_comm(
                {name: _with_nccl_id(group) for name, group in self._by_name().items()},
                f"cuda:{torch.cuda.current_device()}",
                timeout // datetime.timedelta(milliseconds=1),
            )
            self._direct.axes = list(self.axes.names)
        return self._direct.sibling()

    def _by_name(self) -> dict[str, dist.ProcessGroup]:
        """As the runtime looks them up."""
        groups = ((span, group) for span, group in self._groups.items() if span)
        return {"all" if span == self.axes.names else ",".join(span): g for span, g in groups}

    def _group(self, name: str) -> dist.ProcessGroup:
        """Making one communicates."""
        if (span := self.axes.span(name)) not in self._groups:
            members = self.members(name)
            known = [*self._groups.values(), dist.group.WORLD]
            alike = (g for g in known if g and tuple(dist.get_process_group_ranks(g)) == members)
            group: Any = next(alike, None) or dist.new_group(
                list(members), use_local_synchronization=True
            )
            self._groups[span] = group
        return self._groups[span]


class Spread(NamedTuple):
    """What the dimensions of a tensor's mesh stand for."""

    mesh_info: MeshInfo
    data: str = "all"
    """Within one stage."""
    shard: str = "shard"
    split: str = ""


def axes_of(mesh: DeviceMesh) -> Axes:
    """A mesh with other names counts as one with none."""
    if mesh.mesh_dim_names and set(mesh.mesh_dim_names) <= set(NAMES):
        return Axes(tuple(mesh.mesh_dim_names), tuple(mesh.shape))
    if mesh.ndim > 2:
        raise Error(
            f"the mesh has {mesh.ndim} dimensions, so each must have one of the names "
            + ", ".join(NAMES)
        )
    return Axes.unnamed(*mesh.shape)


def spread_of(mesh: DeviceMesh) -> Spread:
    """The first call for a mesh's groups communicates."""
    known = _meshes.setdefault(mesh.get_all_groups()[-1], {})
    if (key := _key(mesh)) not in known:
        known[key] = Spread(MeshInfo(mesh))
    return known[key]


def mesh_info_of(mesh: DeviceMesh) -> MeshInfo:
    return spread_of(mesh).mesh_info


def _key(mesh: DeviceMesh) -> object:
    return mesh.device_type, mesh.mesh_dim_names, *(g.group_name for g in mesh.get_all_groups())


def _with_nccl_id(group: dist.ProcessGroup) -> tuple[bytes, int, int]:
    shared = [_runtime.nccl_unique_id() if group.rank() == 0 else b""]
    dist.broadcast_object_list(shared, group=group, group_src=0)
    return shared[0], group.size(), group.rank()


def _thread_seed() -> int | None:
    seed = os.environ.get("REGRAFT_STREAM_THREADS") or None
    if seed is not None and not (seed.isdecimal() and int(seed) < 2**64):
        raise Error(f"REGRAFT_STREAM_THREADS is a seed, which is a whole number, not '{seed}'")
    return None if seed is None else int(seed)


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
