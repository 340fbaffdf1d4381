"""The kernels, and one rank's step beside FSDP2's, on a GPU. With none it rehearses on the CPU.

The rank is one of eight in PyTorch's `fake` process group, so it holds and computes what it would
in such a job, and sends nothing. Each system has a process of its own. They compile at the same
time, and are timed one after another.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import kernel_times
import torch
import torch.distributed as dist
from systems import System, llama
from torch.testing._internal.distributed.fake_pg import FakeStore

GPU = torch.cuda.is_available()
DEVICE, RANKS, STEPS = "cuda" if GPU else "cpu", 8, 20
SIZES = {"width": 2048, "inner": 8192, "layers": 16, "heads": (32, 8), "vocabulary": 32000}
BATCH = 4, 2048
if not GPU:
    SIZES, BATCH = SIZES | {"width": 256, "inner": 64, "layers": 1, "vocabulary": 64}, (2, 16)
SYSTEMS = (
    "FSDP2 compiled",
    "FSDP2",
    "regraft min fuse",
    "regraft auto fuse",
    "regraft min fuse autocast",
)


def batch(padded):
    ids = torch.randint(SIZES["vocabulary"], BATCH, device=DEVICE)
    if not padded:
        return {"input_ids": ids, "labels": ids}
    lengths = torch.linspace(BATCH[1], BATCH[1] // 2, BATCH[0], device=DEVICE)
    mask = torch.arange(BATCH[1], device=DEVICE) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}


def step(system, inputs):
    start = time.perf_counter()
    loss = system.forward(inputs)
    loss.backward()
    system.optimizer.zero_grad(set_to_none=False)  # the fake group has left them unwritten
    system.optimizer.step()
    system.optimizer.zero_grad()
    loss.item()  # which waits for the device
    return time.perf_counter() - start


def measure(name, ready, turn):
    """Seconds and peak bytes, without padding and with it."""
    try:
        torch.set_num_threads(1)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
        with torch.device(DEVICE):
            model = llama(**SIZES)
        system = System(name, model, dist.init_device_mesh(DEVICE, (RANKS,)), bf16=True)
        batches = [batch(padded) for padded in (False, True)]
        for inputs in 2 * batches:
            step(system, inputs)
            torch.cuda.empty_cache()
    finally:
        ready.wait()
    figures = []
    with turn:
        for inputs in batches:
            step(system, inputs)
            if GPU:
                torch.cuda.reset_peak_memory_stats()
            seconds = statistics.median(step(system, inputs) for _ in range(STEPS))
            figures.append((seconds, torch.cuda.max_memory_allocated()))
        torch.cuda.empty_cache()
    return figures


def main():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(SYSTEMS), context) as pool:
        shared = manager.Barrier(len(SYSTEMS)), manager.Lock()
        jobs = [pool.submit(measure, name, *shared) for name in SYSTEMS]
    print("\n| System | Step, ms | Peak, GiB | Padded: step, ms | Peak, GiB |\n" + "|---" * 5 + "|")
    for name, job in zip(SYSTEMS, jobs, strict=True):
        cells = (
            f"{1e3 * seconds:.1f} ({seconds / first:.2f}) | {peak / 2**30:.2f}"
            for (seconds, peak), (first, _) in zip(job.result(), jobs[0].result(), strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")
    if GPU:
        kernel_times.report(DEVICE)


if __name__ == "__main__":
    main()
