"""What a user changes in a copy of a standard set, the live model does."""

import copy
import logging
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import regraft
from conftest import slow
from models import Pair, squared
from ranks import SHARD_ALL, assert_same, on_ranks, seeded, train_like_one_process
from regraft._config.rule_set import STANDARD_FOLDER

EXECUTORS = ["native", slow("inductor")]


def edited(name, folder, old, new):
    text = (STANDARD_FOLDER / f"{name}.rules").read_text()
    assert old in text
    (path := folder / f"{name}.rules").write_text(text.replace(old, new))
    return path


def sums_for_means(path, executor):
    torch.manual_seed(0)
    reference = copy.deepcopy(model := Pair())
    for rank in range(2):
        squared(reference, seeded(rank, 0)).backward()
    regraft.compile(model, [path], options=SHARD_ALL, executor=executor)
    for stance in ("default", "force_eager"):
        model.zero_grad()
        with torch.compiler.set_stance(stance):
            squared(model, seeded(dist.get_rank(), 0)).backward()
        assert_same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_copy_of_zero3_decides_in_compiled_and_in_uncompiled_code(executor, tmp_path):
    path = edited(
        "zero3", tmp_path, 'world=_ranks(p), reduce="mean"', 'world=_ranks(p), reduce="sum"'
    )
    on_ranks(2, sums_for_means, path, executor)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).sin().exp().tanh()
        return x.sum()


def planned_alike(path, executor):
    x, graphs = torch.ones(256, 32), []
    captured = regraft.capture(Blocks(), x)
    options = {"min_shard_bytes": 0, "memory_budget": 500_000}
    for rules in (["zero3", "recompute"], ["zero3", "recompute", str(path)]):
        model = regraft.compile(Blocks(), rules, options=options, executor=executor, dynamic=False)
        for _ in range(2):
            model(x).backward()
            model.zero_grad()
        words = [f"-r{name}" for name in rules] + [f"-D{k}={v}" for k, v in options.items()]
        command = ["regraft", "rewrite", "-", "-Dworld=2", *words]
        graphs.append(subprocess.check_output(command, input=captured, text=True))
        assert regraft.report(model).graphs == graphs[-1:]
    assert graphs[0].count("recomputed") < graphs[1].count("recomputed")


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_copy_of_budget_decides_and_the_command_gives_the_live_plan(executor, tmp_path):
    path = edited("budget", tmp_path, "<= memory_budget)", "<= 0.6 * memory_budget)")
    on_ranks(2, planned_alike, path, executor)


def released_zero3():
    path = Path(__file__).parent / "released/zero3.rules"
    for names in (None, ("dp_replicate", "dp_shard"), ("dp_shard", "dp_replicate")):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        train_like_one_process(Pair, squared, [path, "schedule"], options=SHARD_ALL, mesh=mesh)


def test_a_copy_of_the_released_zero3_still_trains():
    on_ranks(4, released_zero3)


def test_the_logger_tells_what_is_compiled_and_what_is_not(caplog):
    model = Pair(lambda m, x: m.b((m.a(x), print())[0]))
    with caplog.at_level(logging.INFO, "regraft"):
        squared(regraft.compile(model), None)
    for expected in ("Pair: device_guards", "planned step", "compiled in", "the graph breaks"):
        assert expected in caplog.text
