"""Trains one Llama on two stages, with regraft and with torch.distributed.pipelining's 1F1B."""

import torch
import torch.distributed as dist
from systems import VOCABULARY, llama
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from training import table
from two_ranks import RETURNING, in_turns, on_two_ranks, require_alike, rise_in_memory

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
        """The last stage has the loss."""
        ids, losses = torch.randint(VOCABULARY, BATCH, generator=self.generator), []
        if self.schedule is None:
            losses.append(self.model(input_ids=ids, labels=ids).loss)
            losses[0].backward()
        elif dist.get_rank() == 0:
            self.schedule.step(ids)
        else:
            self.schedule.step(target=ids, losses=losses, return_outputs=False)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss = sum(loss.item() for loss in losses) / max(len(losses), 1)


def measure_times():
    trainers = {name: Trainer(name, llama()) for name in SYSTEMS}
    found = in_turns({name: each.step for name, each in trainers.items()}, TIMED_STEPS)
    if dist.get_rank() == 1:
        require_alike([trainer.loss for trainer in trainers.values()])
    return found


def measure_memory(name):
    rise, *_ = rise_in_memory(
        lambda: Trainer(name, llama(64, 176, heads=(1, 1))), lambda: Trainer(name, llama())
    )
    dist.all_reduce(most := torch.tensor(rise), dist.ReduceOp.MAX)
    return {"bytes": most.item()}


def report(folder, tasks=("time", "memory")):
    if "time" in tasks:
        table("Step, two stages", on_two_ranks(folder, measure_times), "seconds", 1e-3, "ms")
    if "memory" in tasks:
        memory = {n: on_two_ranks(folder, measure_memory, n, variables=RETURNING) for n in SYSTEMS}
        table("Memory of the larger stage", memory, "bytes", 2**20, "MiB")
