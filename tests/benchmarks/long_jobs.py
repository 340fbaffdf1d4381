"""The time to the first step beside `aot_eager`, and resident memory over a long job."""

import ctypes
import gc
import subprocess
import sys
import time

import torch
from systems import SETS, VOCABULARY, llama
from training import SEQUENCES, kibibytes

import regraft


def stepper(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(length=128):
        ids = torch.randint(VOCABULARY, (SEQUENCES, length))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def first_step(system):
    model, start = llama(), time.perf_counter()
    stepper(
        regraft.compile(model, SETS)
        if system == "regraft"
        else torch.compile(model, backend=system)
    )()
    return time.perf_counter() - start


def resident_mebibytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return round(kibibytes("VmRSS") / 1024)


def report():
    def in_new_process(system):
        return float(subprocess.check_output([sys.executable, __file__, system]))

    ours, theirs = map(in_new_process, ("regraft", "aot_eager"))
    print(f"\nThe first step ends after {ours:.1f} s, {ours / theirs:.2f} of aot_eager's time.")
    torch.set_num_threads(1)
    step, levels = stepper(regraft.compile(llama(64, 176, heads=(1, 1)), SETS)), []
    for count in range(1, 501):
        step(4 + count % 20)
        if count % 100 == 0:
            levels.append(resident_mebibytes())
    print(f"Resident MiB after each 100 steps of 20 lengths: {levels}")
    del step
    levels = [resident_mebibytes()]
    for _ in range(5):
        stepper(regraft.compile(llama(256, 704, heads=(4, 4)), SETS))(8)
        levels.append(resident_mebibytes())
    print(f"Resident MiB at first, and after each of five models is deleted: {levels}")


if __name__ == "__main__":
    print(first_step(sys.argv[1]))
