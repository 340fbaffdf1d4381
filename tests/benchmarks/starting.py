"""What the first steps of a job cost on two ranks, compiling included, with padded batches."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from systems import System, llama

VOCABULARY, STEPS, RUNS = 512, 15, 3
LAYERS, DEEP = 16, 64
OURS = "regraft auto fuse"


def batches(rank):
    """Two have fewer rows, and one has no padding."""
    generator = torch.Generator().manual_seed(rank)
    for step in range(STEPS):
        rows = {8: 2, 11: 1}.get(step, 3)
        lengths = torch.randint(8, 49, (rows, 1), generator=generator)
        mask = (torch.arange(lengths.max()) < lengths) | (step == 5)
        ids = torch.randint(VOCABULARY, mask.shape, generator=generator)
        yield {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def rank_main(rank, folder, name, layers):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    mesh, model = dist.init_device_mesh("cpu", (2,)), llama(256, 704, layers, (4, 2), VOCABULARY)
    start = time.perf_counter()
    system, ends = System(name, model, mesh), []
    for _ in range(2):
        losses = [system.step(batch) for batch in batches(rank)]
        ends.append(time.perf_counter())
    if rank == 0:
        print(json.dumps([ends[0] - start, ends[1] - ends[0], losses[-1]]), flush=True)
    dist.barrier()
    dist.destroy_process_group()


def in_new_processes(name, layers, caches):
    """The seconds of the first steps and of the same steps again, and the last loss."""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    variables |= {"REGRAFT_CACHE": f"{caches}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{caches}/theirs"}
    words = [sys.executable, __file__, name, str(layers)]
    return json.loads(subprocess.check_output(words, env=os.environ | variables))


def report():
    runs = defaultdict(list)
    for run in range(RUNS):
        with tempfile.TemporaryDirectory() as caches:
            runs["FSDP2"].append(in_new_processes("FSDP2", LAYERS, caches))
            if run == 0:  # it takes minutes
                runs["FSDP2, compiled"].append(in_new_processes("FSDP2 compiled", LAYERS, caches))
            runs["regraft"].append(in_new_processes(OURS, LAYERS, caches))
            runs["regraft, warm cache"].append(in_new_processes(OURS, LAYERS, caches))
            losses = [own[-1][2] for name, own in runs.items() if "layers" not in name]
            if max(losses) - min(losses) > 1e-2:
                raise SystemExit(f"the systems ended at different losses: {losses}")
            runs[f"regraft, {DEEP} layers"].append(in_new_processes(OURS, DEEP, caches))
    print("\n| | The first steps, s | The same again, s | Starting, s |\n|---|---|---|---|")
    for name, own in runs.items():
        columns = zip(*((first, again, first - again) for first, again, _ in own), strict=True)
        print(f"| {name} |", *(f"{statistics.median(column):.1f} |" for column in columns))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        given = Path(scratch), sys.argv[1], int(sys.argv[2])
        torch.multiprocessing.start_processes(rank_main, given, 2, start_method="fork")
