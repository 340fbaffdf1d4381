"""Times `regraft plan --search` on Llama-3-70B, and holds its order against steps on two ranks."""

import functools
import itertools
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from large_model import CONFIG
from large_model import regraft as command
from systems import VOCABULARY, llama
from two_ranks import in_turns, on_two_ranks

import regraft

BATCH, TIMED_STEPS = (4, 128), 5
NOISE = 0.05
"""Two candidates whose measured paces differ by less have no order."""


def small_llama():
    return llama(layers=6)


def trainer(sets, options):
    axes = dict(axis.split(":") for axis in options.pop("mesh").split(","))
    mesh = dist.init_device_mesh("cpu", tuple(map(int, axes.values())), mesh_dim_names=tuple(axes))
    model = regraft.compile(small_llama(), sets, mesh, options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return model, functools.partial(step, model, optimizer, torch.Generator().manual_seed(0))


def step(model, optimizer, generator):
    ids = torch.randint(VOCABULARY, BATCH, generator=generator)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def measure_hardware(file):
    model, train = trainer(["zero3"], {"mesh": "dp_shard:2"})
    train()
    with regraft.profile(model, save=file):
        train()


def measure_steps(candidates):
    steps = {i: trainer(each["sets"], each["options"])[1] for i, each in enumerate(candidates)}
    return [own["seconds"] for own in in_turns(steps, TIMED_STEPS).values()]


def compare(folder):
    graph, profile = folder / "small.graph", folder / "profile.json"
    ids = torch.zeros(BATCH, dtype=torch.int64)
    graph.write_text(regraft.capture(small_llama(), input_ids=ids, labels=ids))
    on_two_ranks(folder, measure_hardware, str(profile))
    hardware = (
        f"-D{name}={figure}"
        for name, figure in json.loads(Path(profile).read_text())["hardware"].items()
    )
    best = json.loads(command("plan", graph, "--search", "-Dworld=2", *hardware, "--json", "-"))[
        "best"
    ]
    seconds = on_two_ranks(folder, measure_steps, best)
    paces = [each["batches"] / own for each, own in zip(best, seconds, strict=True)]
    print(f"\n{'Batches a second':68}{'predicted':>10}{'measured':>10}")
    for each, pace in zip(best, paces, strict=True):
        name = f"{each['options']['mesh']} {' '.join(each['sets'])}"
        print(f"{name:68}{each['batches_per_second']:10.2f}{pace:10.2f}")
    pairs = [(a, b) for a, b in itertools.combinations(paces, 2) if abs(a / b - 1) > NOISE]
    print(f"{sum(a > b for a, b in pairs)} of the {len(pairs)} pairs that differ are in order.")


def report(folder, layers):
    config, graph = folder / "config.json", folder / "llama.graph"
    config.write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    command("capture", config, "--dtype", "bf16", "--batch", 8, "--length", 4096, "-o", graph)
    start = time.perf_counter()
    print(
        command("plan", graph, "--search", "-Dworld=512", "-Ddevice_memory=80GiB", "-Don_gpus=true")
    )
    print(f"The search took {time.perf_counter() - start:.0f} s.", flush=True)
    compare(folder)
