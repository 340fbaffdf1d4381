"""Trains one Llama on two stages, with regraft and with torch.distributed.pipelining's 1F1B."""

import gc
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from systems import VOCABULARY, llama
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from training import RETURNING, SKIPPED_STEPS, kibibytes, table

import regraft

SYSTEMS = ("torch 1F1B", "pipeline_parallel", "zero_bubble", "fuse")
BATCH, MICRO_BATCHES, TIMED_STEPS = (8, 128), 4, 11
LAYERS_OF_THE_FIRST = 6
"""Of ten. The other stage has the head too, and regraft cuts there as well."""


class Stage(nn.Module):
    """The model as its user would split it by hand."""

    def __init__(self, model, is_first):
        super().__init__()
        self.body, self.head, self.is_first = model.model, model.lm_head, is_first
        layers = list(self.body.layers)
        if is_first:
            layers, self.body.norm, self.head = layers[:LAYERS_OF_THE_FIRST], nn.Identity(), None
        else:
            layers, self.body.embed_tokens = layers[LAYERS_OF_THE_FIRST:], None
        self.body.layers = nn.ModuleList(layers)

    def forward(self, x):
        if self.is_first:
            return self.body(input_ids=x).last_hidden_state
        return self.head(self.body(inputs_embeds=x).last_hidden_state)


class Trainer:
    def __init__(self, name, model):
        self.generator, self.schedule = torch.Generator().manual_seed(0), None
        if name == SYSTEMS[0]:
            score = model.loss_function
            model = Stage(model, dist.get_rank() == 0)
            stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
            self.schedule = Schedule1F1B(stage, MICRO_BATCHES, lambda y, t: score(y, t, VOCABULARY))
        else:
            mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("pp",))
            sets = list(dict.fromkeys(["pipeline_parallel", name]))
            regraft.compile(model, sets, mesh, {"micro_batches": MICRO_BATCHES})
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(self):
        """Gives its seconds. The last stage has the loss."""
        ids, losses = torch.randint(VOCABULARY, BATCH, generator=self.generator), []
        dist.barrier()
        start = time.perf_counter()
        if self.schedule is None:
            losses.append(self.model(input_ids=ids, labels=ids).loss)
            losses[0].backward()
        elif dist.get_rank() == 0:
            self.schedule.step(ids)
        else:
            self.schedule.step(target=ids, losses=losses, return_outputs=False)
        self.optimizer.step()
        self.optimizer.zero_grad()
        dist.barrier()
        self.loss = sum(loss.item() for loss in losses) / max(len(losses), 1)
        return time.perf_counter() - start


def measure_times(names):
    """The systems take turns, so that the machine's noise hits all alike."""
    trainers = {name: Trainer(name, llama()) for name in names}
    seconds = [
        {n: t.step() for n, t in trainers.items()} for _ in range(SKIPPED_STEPS + TIMED_STEPS)
    ]
    losses = [trainer.loss for trainer in trainers.values()]
    if dist.get_rank() == 1 and max(losses) - min(losses) > 1e-3:
        raise SystemExit(f"the systems ended at different losses: {losses}")
    timed = seconds[SKIPPED_STEPS:]
    return {name: {"seconds": statistics.median(step[name] for step in timed)} for name in names}


def measure_memory(names):
    """The larger of the two ranks' rises in resident memory, after a narrow model has filled the
    caches of code."""
    (name,) = names
    Trainer(name, llama(64, 176, heads=(1, 1))).step()
    torch.compiler.reset()
    gc.collect()
    floor, trainer = kibibytes("VmRSS"), Trainer(name, llama())
    for _ in range(SKIPPED_STEPS):
        trainer.step()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    trainer.step()
    rise = torch.tensor(1024 * (kibibytes("VmHWM") - floor))
    dist.all_reduce(rise, dist.ReduceOp.MAX)
    return {name: {"bytes": rise.item()}}


def on_two_ranks(folder, task, names):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    variables |= RETURNING if task == "memory" else {}
    words = [sys.executable, __file__, folder, task, *names]
    subprocess.run(words, check=True, env=os.environ | variables, stdout=sys.stderr)
    return json.loads((folder / "result.json").read_text())


def rank_main(rank, folder, task, *names):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    result = (measure_times if task == "time" else measure_memory)(names)
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def report(folder, tasks=("time", "memory")):
    if "time" in tasks:
        table("Step, two stages", on_two_ranks(folder, "time", SYSTEMS), "seconds", 1e-3, "ms")
    if "memory" in tasks:
        memory = {name: on_two_ranks(folder, "memory", [name])[name] for name in SYSTEMS}
        table("Memory of the larger stage", memory, "bytes", 2**20, "MiB")


if __name__ == "__main__":
    given = Path(sys.argv[1]), *sys.argv[2:]
    (given[0] / "store").unlink(missing_ok=True)
    torch.multiprocessing.start_processes(rank_main, given, 2, start_method="fork")
