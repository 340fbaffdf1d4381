"""Trains one Llama on two Gloo ranks with regraft, DDP and FSDP2, for step time and memory."""

import copy
import functools
import gc
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import regraft

SETS = ["zero3", "schedule"]
SYSTEMS = ("FSDP2", "DDP", "regraft min", "regraft auto", "regraft auto fuse")
PLANNED = SYSTEMS[2:4]
VOCABULARY, BATCH = 8000, (2, 128)
SKIPPED_STEPS, TIMED_STEPS = 3, 15
# With this threshold the allocator returns what is freed.
RETURNING = {"MALLOC_MMAP_THRESHOLD_": "65536"}
SLOW_LINK = (
    "ip link set lo up && tc qdisc add dev lo root tbf rate 4gbit burst 1mb latency 100ms"
    ' && exec "$@"'
)


def llama(heads=8):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64 * heads, "intermediate_size": 176 * heads}
    depth = {"num_hidden_layers": 10, "num_attention_heads": heads}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes, **depth))


class Trainer:
    def __init__(self, system, model, batch=BATCH):
        if system == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        elif system.startswith("FSDP2"):
            if system.endswith("checkpointed"):
                model.gradient_checkpointing_enable()
            for part in [*model.model.layers, model]:
                fully_shard(part)
        else:
            _, budget, *more = system.split()
            regraft.compile(model, SETS + more, options={"memory_budget": budget})
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), lr=1e-4)
        if "offload_optimizer" in system:
            regraft.attach(model, self.optimizer)
        self.batch = batch
        self.generator = torch.Generator().manual_seed(dist.get_rank())

    def step(self):
        """Gives its seconds."""
        ids = torch.randint(VOCABULARY, self.batch, generator=self.generator)
        dist.barrier()
        start = time.perf_counter()
        self.loss = self.model(input_ids=ids, labels=ids).loss
        self.loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - start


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


def captured(model):
    ids = torch.zeros(BATCH, dtype=torch.int64)
    return regraft.capture(model, input_ids=ids, labels=ids)


def measure_times(folder):
    """The systems take turns, so that the machine's noise hits all alike."""
    model = llama()
    trainers = {system: Trainer(system, copy.deepcopy(model)) for system in SYSTEMS}
    seconds = defaultdict(list)
    for _ in range(SKIPPED_STEPS + TIMED_STEPS):
        for system, trainer in trainers.items():
            seconds[system].append(trainer.step())
    losses = [trainer.loss.item() for trainer in trainers.values()]
    if max(losses) - min(losses) > 1e-3:
        raise SystemExit(f"the systems ended at different losses: {losses}")
    found = {s: {"seconds": statistics.median(own[SKIPPED_STEPS:])} for s, own in seconds.items()}
    graph = captured(model)
    for system in PLANNED:
        trainer, file = trainers[system], folder / "profile.json"
        with regraft.profile(trainer.model, save=file):
            for _ in range(5):
                trainer.step()
        tuned = [trainer.step() for _ in range(SKIPPED_STEPS + 5)][SKIPPED_STEPS:]
        predicted = predict(graph, system, "--profile", file)["step_seconds"]
        found[system]["forecast"] = predicted / statistics.median(tuned)
    return found


def kibibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_memory(system, length):
    """The rise in resident memory, after a narrow model has filled the caches of code."""
    Trainer(system, llama(heads=1)).step()
    torch.compiler.reset()
    gc.collect()
    floor = kibibytes("VmRSS")
    trainer = Trainer(system, llama(), (BATCH[0], length))
    for _ in range(SKIPPED_STEPS):
        trainer.step()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    seconds = trainer.step()
    return {
        "bytes": 1024 * (kibibytes("VmHWM") - floor),
        "seconds": seconds,
        "loss": trainer.loss.item(),
    }


def on_two_ranks(folder, task, prefix=(), length=BATCH[1], **variables):
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    words = [*prefix, sys.executable, __file__, folder, task, str(length)]
    subprocess.run(words, check=True, env=os.environ | variables)
    return json.loads((folder / "result.json").read_text())


def rank_main(rank, folder, task, length):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    result = measure_times(folder) if task == "time" else measure_memory(task, length)
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def slow_link():
    """The words that run a command in a network namespace of its own, if this machine allows it."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", SLOW_LINK, "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0
    return prefix if works else None


def report(folder):
    def table(title, figures, key, scale, unit):
        print(f"\n{title:32}{'of FSDP2':>10}{'of DDP':>8}{'plan over measured':>20}")
        for system, own in figures.items():
            fsdp2, ddp = (own[key] / figures[peer][key] for peer in SYSTEMS[:2])
            forecast = f"{own['forecast']:20.2f}" if "forecast" in own else ""
            print(
                f"{system:18}{own[key] / scale:10.0f} {unit:3}{fsdp2:10.2f}{ddp:8.2f}{forecast}",
                flush=True,
            )

    times = functools.partial(table, key="seconds", scale=1e-3, unit="ms")
    times("Step on loopback", on_two_ranks(folder, "time"))
    if prefix := slow_link():
        times("Step on a 4 Gbit/s link", on_two_ranks(folder, "time", prefix))
    else:
        print("\nThe slow link needs unshare, ip, tc and network namespaces, so it is left out.")
    memory = {system: on_two_ranks(folder, system, **RETURNING) for system in SYSTEMS}
    graph = captured(llama())
    for system in PLANNED:
        memory[system]["forecast"] = predict(graph, system)["peak_bytes"] / memory[system]["bytes"]
    table("Memory of a rank", memory, "bytes", 2**20, "MiB")


if __name__ == "__main__":
    given = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    (given[0] / "store").unlink(missing_ok=True)
    torch.multiprocessing.start_processes(rank_main, given, 2, start_method="fork")
