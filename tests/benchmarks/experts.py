"""Trains a mixture of 16 experts on two ranks, with expert parallelism and with sharding alone."""

import torch.distributed as dist
from systems import mixture_of_experts
from training import Trainer, Workload, table
from two_ranks import in_turns, on_two_ranks, require_alike

SYSTEMS = {
    "FSDP2": "FSDP2",
    "zero3": "regraft auto",
    "expert_parallel": "regraft auto expert_parallel",
    "expert_parallel fuse": "regraft auto expert_parallel fuse",
}
EXPERTS, TIMED_STEPS = 16, 11


def measure_times():
    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    trainers = {
        name: Trainer(words, mixture_of_experts(EXPERTS), Workload(()), mesh)
        for name, words in SYSTEMS.items()
    }
    found = in_turns({name: each.step for name, each in trainers.items()}, TIMED_STEPS)
    require_alike([trainer.loss for trainer in trainers.values()])
    return found


def report(folder):
    table(f"Step, {EXPERTS} experts", on_two_ranks(folder, measure_times), "seconds", 1e-3, "ms")
