"""Measures the machine, for the options of the hardware dialect."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch import nn

from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.mesh_info import MeshInfo
from regraft._distributed.placement import local_part

_REPEATS = 7
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device_memory(mesh_info: MeshInfo, model: nn.Module) -> int:
    """What the model holds and what is free, on the rank where that is least. The ranks of one host
    share its main memory."""
    parts = map(local_part, [*model.parameters(), *model.buffers()])
    held = sum(part.nbytes for part in parts if part.device.type == mesh_info.device)
    if mesh_info.device == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        own = held + cached + torch.cuda.mem_get_info()[0]
    else:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", mesh_info.count))
        limits = (
            Path(file).read_text().strip() for file in _CONTAINER_LIMITS if os.path.exists(file)
        )
        shares = (int(limit) // neighbours for limit in limits if limit.isdigit())
        own = min([held + psutil.virtual_memory().available // neighbours, *shares])
    return int(
        -mesh_info.checker.announce(
            CollectiveFingerprint("the comparison of the devices' memory"), [-own]
        )[0]
    )


def measure_hardware(mesh_info: MeshInfo, dtype: torch.dtype) -> dict[str, float]:
    """All ranks call this together. It takes 16 MiB of a CPU's memory, and 256 MiB of a GPU's."""
    side = 1024 if mesh_info.device == "cpu" else 4096
    source, target = torch.ones(2, side, side, dtype=dtype, device=mesh_info.device)

    def seconds(work: Callable[[], object]) -> float:
        def once() -> float:
            start = time.perf_counter()
            work()
            torch.get_device_module(mesh_info.device).synchronize()
            return time.perf_counter() - start

        return statistics.median([once() for _ in range(_REPEATS)])

    figures = {
        "flops": 2 * side**3 / seconds(lambda: torch.mm(source, source, out=target)),
        "memory_bandwidth": 2 * source.nbytes / seconds(lambda: target.copy_(source)),
    }
    if mesh_info.count > 1:
        mesh_info.checker.announce(CollectiveFingerprint("the end of regraft.profile"))

        def gather(shard: torch.Tensor) -> float:
            return seconds(lambda: mesh_info.comm.all_gather(shard, len(shard) * mesh_info.count))

        part = source.view(-1)[: 2 * source.numel() // mesh_info.count]
        latency, large = gather(part[:1]), gather(part)
        figures["link_latency"] = latency
        figures["link_bandwidth"] = (
            part.nbytes * (mesh_info.count - 1) / max(large - latency, large / 2)
        )
    return figures
