"""Trains one model on two Gloo ranks with regraft and with its peers, for step time and memory."""

import copy
import functools
import importlib.util
import json
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from systems import SETS, VOCABULARY, System, llama, mixture_of_experts
from two_ranks import RETURNING, in_turns, on_two_ranks, require_alike, rise_in_memory

import regraft

PEERS = ("FSDP2 compiled", "FSDP2", "DDP compiled", "DeepSpeed")
OURS = ("regraft min fuse", "regraft auto fuse")
PLANNED = ("regraft min", "regraft auto")
SEQUENCES = 2


@dataclass(frozen=True)
class Workload:
    systems: tuple[str, ...]
    length: int = 128
    bf16: bool = False
    timed_steps: int = 15
    build: Callable[[], torch.nn.Module] = llama


WORKLOADS = {
    "f32": Workload((*PEERS, *OURS)),
    "bf16": Workload((*PEERS, *OURS, "regraft min fuse autocast"), bf16=True),
    "long": Workload((*PEERS, *OURS), length=1024, timed_steps=5),
    "logits": Workload(
        ("FSDP2 compiled chunked", "regraft min fuse chunk"),
        length=1024,
        timed_steps=3,
        build=functools.partial(llama, vocabulary=64000),
    ),
    "slow_link": Workload((*PEERS, *OURS)),
    "experts": Workload(("FSDP2", *OURS), build=mixture_of_experts),
    "symbolic": Workload(("regraft auto fuse static", "regraft auto fuse")),
    "predictions": Workload(PLANNED),
}
SLOW_LINK = (
    "ip link set lo up && tc qdisc add dev lo root tbf rate 4gbit burst 1mb latency 100ms"
    ' && exec "$@"'
)


class Trainer:
    def __init__(self, name, model, workload, mesh=None):
        self.system = System(name, model, mesh or dist.init_device_mesh("cpu", (2,)), workload.bf16)
        self.batch = SEQUENCES, workload.length
        self.generator = torch.Generator().manual_seed(dist.get_rank())

    def step(self):
        ids = torch.randint(VOCABULARY, self.batch, generator=self.generator)
        self.loss = self.system.step({"input_ids": ids, "labels": ids})


def predict(graph, system, *words):
    options = ["-D", "world=2", "-D", f"memory_budget={system.split()[1]}"]
    words = [
        "regraft",
        "plan",
        "-",
        *(f"-r{name}" for name in SETS),
        *options,
        *words,
        "--json",
        "-",
    ]
    return json.loads(subprocess.check_output(words, input=graph, text=True))


def captured():
    ids = torch.zeros(SEQUENCES, WORKLOADS["predictions"].length, dtype=torch.int64)
    return regraft.capture(llama(), input_ids=ids, labels=ids)


def measure_times(folder, kind, names):
    workload = WORKLOADS[kind]
    model = workload.build()
    trainers = {name: Trainer(name, copy.deepcopy(model), workload) for name in names}
    found = in_turns({name: each.step for name, each in trainers.items()}, workload.timed_steps)
    require_alike([trainer.loss for trainer in trainers.values()], 3e-2 if workload.bf16 else 1e-3)
    for name in (name for name in names if name in PLANNED):
        trainer, file = trainers[name], Path(folder, "profile.json")
        with regraft.profile(trainer.system.model, save=file):
            for _ in range(5):
                trainer.step()
        tuned = in_turns({name: trainer.step}, 5)[name]["seconds"]
        predicted = predict(captured(), name, "--profile", file)["step_seconds"]
        found[name]["forecast"] = predicted / tuned
    return found


def measure_memory(kind, name):
    workload = WORKLOADS[kind]
    rise, trainer, seconds = rise_in_memory(
        lambda: Trainer(name, llama(64, 176, heads=(1, 1)), workload),
        lambda: Trainer(name, workload.build(), workload),
    )
    return {"bytes": rise, "seconds": seconds, "loss": trainer.loss}


def memory_of(folder, workload, name):
    return on_two_ranks(folder, measure_memory, workload, name, variables=RETURNING)


def times_of(folder, workload, names, prefix=()):
    return on_two_ranks(folder, measure_times, str(folder), workload, names, prefix=prefix)


def slow_link():
    """The words that run a command in a network namespace of its own, if this machine allows it."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", SLOW_LINK, "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0
    return prefix if works else None


def has_bf16_instructions():
    return re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", Path("/proc/cpuinfo").read_text())


def table(title, figures, key, scale, unit):
    print(f"\n{title:40}{'of the first':>14}{'plan over measured':>20}")
    first = next(iter(figures.values()))[key]
    for name, own in figures.items():
        forecast = f"{own['forecast']:20.2f}" if "forecast" in own else ""
        cells = f"{own[key] / scale:10.0f} {unit:3}{own[key] / first:14.2f}{forecast}"
        print(f"{name:26}{cells}", flush=True)


def report(folder, workload, tasks=("time", "memory")):
    names = list(WORKLOADS[workload].systems)
    if "DeepSpeed" in names and importlib.util.find_spec("deepspeed") is None:
        print("\nDeepSpeed is not installed, so it is left out.")
        names.remove("DeepSpeed")
    prefix = slow_link() if workload == "slow_link" else ()
    if prefix is None:
        print("\nThe slow link needs unshare, ip, tc and network namespaces, so it is left out.")
    elif "time" in tasks and WORKLOADS[workload].bf16 and not has_bf16_instructions():
        print("\nThis CPU has no bf16 instructions, so the times in bf16 are left out.")
    elif "time" in tasks:
        times = times_of(folder, workload, names, prefix)
        table(f"Step, {workload}", times, "seconds", 1e-3, "ms")
    if "memory" in tasks and workload not in ("slow_link", "experts", "symbolic"):
        memory = {name: memory_of(folder, workload, name) for name in names}
        for name in (name for name in names if name in PLANNED):
            memory[name]["forecast"] = (
                predict(captured(), name)["peak_bytes"] / memory[name]["bytes"]
            )
        table(f"Memory of a rank, {workload}", memory, "bytes", 2**20, "MiB")
