"""Runs a benchmark's function on two Gloo ranks of a new process, with one thread each."""

import gc
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

SKIPPED_STEPS = 3
# With this threshold the allocator returns what is freed.
RETURNING = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def on_two_ranks(folder, function, *arguments, variables=(), prefix=()):
    """The arguments, and what the first rank returns, pass as JSON."""
    own = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    call = json.dumps([function.__module__, function.__name__, arguments])
    (folder / "store").unlink(missing_ok=True)
    words = [*prefix, sys.executable, __file__, folder, call]
    subprocess.run(words, check=True, env=os.environ | own | dict(variables), stdout=sys.stderr)
    return json.loads((folder / "result.json").read_text())


def timed(step):
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start


def in_turns(steps, count):
    """Each one's median. They take turns, so that the machine's noise hits all alike."""
    rounds = [
        {name: timed(step) for name, step in steps.items()} for _ in range(SKIPPED_STEPS + count)
    ]
    return {
        name: {"seconds": statistics.median(each[name] for each in rounds[SKIPPED_STEPS:])}
        for name in steps
    }


def require_alike(losses, tolerance=1e-3):
    if max(losses) - min(losses) > tolerance:
        raise SystemExit(f"the systems ended at different losses: {losses}")


def kibibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def rise_in_memory(narrow, full):
    """In a step's resident memory, after a narrow model has filled the caches of code. The two
    make the trainers. Also gives the second, and the seconds of that step."""
    narrow().step()
    torch.compiler.reset()
    gc.collect()
    floor, trainer = kibibytes("VmRSS"), full()
    for _ in range(SKIPPED_STEPS):
        trainer.step()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    seconds = timed(trainer.step)
    return 1024 * (kibibytes("VmHWM") - floor), trainer, seconds


def _main(rank, folder, function, arguments):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    result = function(*arguments)
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    module, name, given = json.loads(sys.argv[2])
    task = Path(sys.argv[1]), getattr(importlib.import_module(module), name), given
    torch.multiprocessing.start_processes(_main, task, 2, start_method="fork")
