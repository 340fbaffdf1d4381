"""Resident memory over a long job."""

import ctypes
import gc

import torch
from systems import SETS, VOCABULARY, llama
from training import SEQUENCES
from two_ranks import kibibytes

import regraft


def stepper(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(length=128):
        ids = torch.randint(VOCABULARY, (SEQUENCES, length))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def resident_mebibytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return round(kibibytes("VmRSS") / 1024)


def report():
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
