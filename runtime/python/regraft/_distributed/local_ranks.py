"""Runs a function on local ranks, which talk over loopback."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.spawn import (
    ProcessExitedException,
    ProcessRaisedException,
    start_processes,
)

from regraft._distributed.axes import Axes, Groups
from regraft._distributed.mesh_info import MeshInfo
from regraft._runtime import CommContext
from regraft._support.errors import Error

Results = dict[str, torch.Tensor]


def on_ranks(
    axes: Axes,
    groups: Collection[Groups],
    run_rank: Callable[[int, CommContext], Results],
    device: str = "cpu",
) -> list[Results]:
    """The ranks are forked, so they share the prepared program. The first failure ends them all."""
    if (world := axes.size()) == 1:
        alone = MeshInfo(None).new_comm()
        alone.axes = list(axes.names)
        return [run_rank(0, alone)]

    def main(rank: int, folder: Path) -> None:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        if device != "cpu":
            torch.cuda.set_device(rank)
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=world)
        try:
            mesh = init_device_mesh(device, axes.sizes, mesh_dim_names=axes.names)
            mesh_info = MeshInfo(mesh)
            for each in sorted(groups):
                mesh_info.mesh_for_parameters(mesh, each)
            results = run_rank(rank, mesh_info.new_comm())
        except Error as error:
            with contextlib.suppress(FileExistsError), (folder / "error").open("x") as file:
                file.write(str(error))
            sys.exit(1)
        torch.save(results, folder / str(rank))
        dist.barrier()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
        try:
            start_processes(main, (folder,), nprocs=world, start_method="fork")
        except (ProcessExitedException, ProcessRaisedException) as failure:
            told = folder / "error"
            raise Error(
                told.read_text() if told.exists() else f"a rank failed: {failure}"
            ) from failure
        return [torch.load(folder / str(rank)) for rank in range(world)]
