"""Trains a mixture of 16 experts on two ranks, with expert parallelism and with sharding alone."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from systems import VOCABULARY, System, mixture_of_experts
from training import SEQUENCES, SKIPPED_STEPS, table

SYSTEMS = {
    "FSDP2": "FSDP2",
    "zero3": "regraft auto",
    "expert_parallel": "regraft auto expert_parallel",
    "expert_parallel fuse": "regraft auto expert_parallel fuse",
}
EXPERTS, LENGTH, TIMED_STEPS = 16, 128, 11


def measure_times():
    """The systems take turns, so that the machine's noise hits all alike."""
    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    systems = {
        name: System(words, mixture_of_experts(EXPERTS), mesh) for name, words in SYSTEMS.items()
    }
    generator, losses = torch.Generator().manual_seed(dist.get_rank()), {}
    seconds = {name: [] for name in systems}
    for _ in range(SKIPPED_STEPS + TIMED_STEPS):
        ids = torch.randint(VOCABULARY, (SEQUENCES, LENGTH), generator=generator)
        for name, system in systems.items():
            dist.barrier()
            start = time.perf_counter()
            losses[name] = system.step({"input_ids": ids, "labels": ids})
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    if max(losses.values()) - min(losses.values()) > 1e-3:
        raise SystemExit(f"the systems ended at different losses: {losses}")
    return {n: {"seconds": statistics.median(own[SKIPPED_STEPS:])} for n, own in seconds.items()}


def rank_main(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    result = measure_times()
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def report(folder):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    words = [sys.executable, __file__, folder]
    subprocess.run(words, check=True, env=os.environ | variables, stdout=sys.stderr)
    times = json.loads((folder / "result.json").read_text())
    table(f"Step, {EXPERTS} experts", times, "seconds", 1e-3, "ms")


if __name__ == "__main__":
    (scratch := Path(sys.argv[1])).joinpath("store").unlink(missing_ok=True)
    torch.multiprocessing.start_processes(rank_main, (scratch,), 2, start_method="fork")
