"""The backends behind a process group."""

import datetime
from typing import Any

import torch
import torch.distributed as dist


def timeout(group: dist.ProcessGroup, device: str) -> datetime.timedelta:
    backend: Any = group._get_backend(torch.device(device))
    return backend.options._timeout  # type: ignore[no-any-return]


def collectives_started() -> int:
    """By this rank, in the default process group."""
    return dist.distributed_c10d._get_default_group()._get_sequence_number_for_group()  # type: ignore[attr-defined, no-any-return]


def gloo_twin(group: dist.ProcessGroup, device: str) -> dist.ProcessGroup | None:
    """A Gloo group of the same ranks and timeout, if Gloo or NCCL serves this one. Unlike
    `new_group`, it involves no other rank and does not change the names of later groups."""
    cpu, name = torch.device("cpu"), f"regraft:{group.group_name}"
    original: Any = group._get_backend(torch.device(device))
    if original.name() not in ("gloo", "nccl"):
        return None
    place = (
        torch._C._distributed_c10d.PrefixStore(name, group.get_group_store()),
        group.rank(),
        group.size(),
    )
    twin = dist.ProcessGroup(*place)
    backend = dist.ProcessGroupGloo(*place, timeout(group, device))
    twin._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, backend)
    twin._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    twin._set_group_name(name)  # type: ignore[arg-type]
    torch._C._distributed_c10d._register_process_group(twin.group_name, twin)
    return twin
