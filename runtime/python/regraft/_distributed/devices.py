"""Finds the device that a rank trains on."""

import os
import socket

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from regraft._distributed.collective_checker import CollectiveChecker


def default_device_type(model: nn.Module) -> str:
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    return "cuda" if on_gpu or (dist.is_initialized() and _has_nccl(None)) else "cpu"


def take_own_gpu(model: nn.Module, mesh: DeviceMesh, checker: CollectiveChecker) -> None:
    """Makes this rank's GPU the current one. That is the one which the script has named in any way.
    Where that would put NCCL's ranks of one host on one GPU, it is that of `LOCAL_RANK`."""
    group = mesh.get_all_groups()[-1]
    places = [group.bound_device_id, *(parameter.device for parameter in model.parameters())]
    named = (place.index for place in places if place is not None and place.type == "cuda")
    index = torch.cuda.current_device() or next(named, 0)
    own = socket.gethostname(), str(torch.cuda.get_device_properties(index).uuid)
    everyone = checker.collect("the choice of GPUs", own)
    neighbours = [taken for taken in everyone if taken[0] == own[0]]
    if len(set(neighbours)) < len(neighbours) and _has_nccl(group):
        earlier = sum(host == own[0] for host, _ in everyone[: checker.rank()])
        local_rank = int(os.environ.get("LOCAL_RANK", earlier))
        index = local_rank if local_rank < torch.cuda.device_count() else index
    torch.cuda.set_device(index)


def _has_nccl(group: dist.ProcessGroup | None) -> bool:
    """However the backend was spelt, as in "cpu:gloo,cuda:nccl", or left out."""
    return "cuda:nccl" in dist.get_backend_config(group).split(",")
