"""The kernels and a training step on one device, beside eager PyTorch: one_device.py cuda|cpu."""

import copy
import statistics
import sys
import time

import kernels
import torch
from training import SETS, SKIPPED_STEPS, TIMED_STEPS, VOCABULARY, llama

import regraft

SYSTEMS = {"eager": None, "regraft": SETS, "regraft with fuse": [*SETS, "fuse"]}
# The model's heads and dtype, and the batch.
SIZES = {"cpu": (2, torch.float32, (2, 128)), "cuda": (32, torch.bfloat16, (4, 2048))}


def report(device):
    heads, dtype, batch = SIZES[device]
    original = llama(heads).to(device, dtype)
    ids = torch.randint(VOCABULARY, batch, device=device)
    print("\n| System | Forward and backward, ms | Of eager | Loss |\n|---|---|---|---|")
    medians = []
    for system, rules in SYSTEMS.items():
        model = copy.deepcopy(original)
        model = regraft.compile(model, rules) if rules else model
        seconds = []
        for _ in range(SKIPPED_STEPS + TIMED_STEPS):
            start = time.perf_counter()
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            model.zero_grad()
            value = loss.item()  # which waits for the device
            seconds.append(time.perf_counter() - start)
        medians.append(statistics.median(seconds[SKIPPED_STEPS:]))
        print(
            f"| {system} | {1e3 * medians[-1]:.1f} | {medians[-1] / medians[0]:.2f} | {value:.3f} |"
        )


if __name__ == "__main__":
    kernels.report(sys.argv[1])
    report(sys.argv[1])
