"""The sets that spend memory on speed, on live models."""

import copy
import json
import re
import subprocess

import pytest
import torch
import torch.distributed as dist
from torch import nn

import models
import regraft
from conftest import ROOT, slow
from models import VOCABULARY, Pair, next_token, squared
from ranks import SHARD_ALL, collectives, on_ranks, train_like_one_process, whole
from tensor_memory import peak_of_step

SCHEDULED = ["zero3", "schedule"]


def every_stage():
    for rules in (["zero1"], ["zero2", "prefetch"], ["ddp", "schedule"]):
        train_like_one_process(Pair, squared, rules, {} if "ddp" in rules else SHARD_ALL)
    model = train_like_one_process(models.gpt2, next_token, SCHEDULED)
    assert regraft.report(model).uncompiled == []
    next_token(model, torch.Generator().manual_seed(100 * dist.get_rank()))  # a length it knows
    assert {"keep_gathered", "bucket_gathers", "gather_ahead"} <= set(regraft.report(model).fired)


def test_every_stage_trains_like_one_process():
    on_ranks(3, every_stage)


def two_dimensions():
    def partly_compiled():
        return Pair(lambda m, x: torch.compiler.disable(m.b)(m.a(x).tanh()), spare=nn.Linear(1, 1))

    mesh = dist.init_device_mesh("cpu", (2, 2))
    for rules in (["zero3"], SCHEDULED):
        options = {"min_shard_bytes": 32}
        model = train_like_one_process(partly_compiled, squared, rules, options, mesh=mesh)
        assert [placement.is_shard() for placement in model.a.weight.placements] == [False, True]
        assert len(model.a.weight.to_local()) == (3, 2)[dist.get_rank() % 2]
        assert 'group="replicate"' in regraft.report(model).graphs[0]


def test_a_mesh_of_two_dimensions_shards_within_one():
    on_ranks(4, two_dimensions)


def wide_llama(kind):
    torch.manual_seed(0)
    model = models.llama(256, 700, 3)
    if kind == "checkpointed":
        model.gradient_checkpointing_enable()
    return model


class Broken(nn.Module):
    """A model of several graphs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, 384)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(384, 768), nn.GELU(), nn.Linear(768, 384)) for _ in range(3)
        )

    def forward(self, input_ids, labels):
        x = self.blocks[0](self.table(input_ids))
        torch._dynamo.graph_break()
        x = self.blocks[1](x)
        torch._dynamo.graph_break()
        return {"loss": self.blocks[2](x).square().mean()}


class Job:
    def __init__(self, kind, budget, length=64, device="cpu"):
        self.model = (Broken() if kind == "broken" else wide_llama(kind)).to(device)
        self.ids = torch.randint(VOCABULARY, (2, length), device=device)
        self.options = {"memory_budget": budget}

    def compile(self):
        regraft.compile(self.model, SCHEDULED, options=self.options)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        return self

    def work(self):
        self.model(input_ids=self.ids, labels=self.ids)["loss"].backward()

    def peak(self):
        for _ in range(2):
            self.work()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return peak_of_step(self.model, self.optimizer, self.work)


def least_budget(kind, length=64, device="cpu"):
    with pytest.raises(regraft.Error, match=r"does not fit a memory_budget of 1\.0KiB") as raised:
        Job(kind, "1KiB", length, device).compile().work()
    return int(re.search(r"the least that it fits is (\d+)", str(raised.value))[1])


def within_budget(kind, device="cpu"):
    least, gathers = least_budget(kind, device=device), []
    for budget in (least, int((1.8 if kind == "broken" else 1.25) * least)):
        job = Job(kind, budget, device=device)
        graph = regraft.capture(job.model, input_ids=job.ids, labels=job.ids)
        words = [
            "plan",
            "-",
            "-r",
            "zero3",
            "-r",
            "schedule",
            "--json",
            "-",
            "-D",
            f"world={dist.get_world_size()}",
        ]
        words += ["-D", f"memory_budget={budget}"]
        plan = json.loads(subprocess.check_output(["regraft", *words], input=graph, text=True))
        measured = job.compile().peak()
        print(f"{kind}: budget {budget}, planned {plan['peak_bytes']}, measured {measured}")
        assert measured <= budget
        assert plan["peak_bytes"] == pytest.approx(measured, rel=0.05)
        gathers.append(sum(g.count("comm.wait") for g in regraft.report(job.model).graphs))
    assert gathers[1] < gathers[0]


@pytest.mark.parametrize("kind", [slow("plain"), slow("checkpointed"), "broken"])
def test_the_peak_is_within_the_budget_and_as_planned(kind):
    on_ranks(2, within_budget, kind)


def uneven_lengths():
    """The last rank's longest batch leaves little room, and the first's would leave more."""
    last = dist.get_rank() == 1
    budget = int(1.1 * least_budget("plain", 96 if last else 8))
    job, orders = Job("plain", budget).compile(), set()
    for length in (32, 32, 96, 96, 48) if last else (8,) * 5:
        job.ids = torch.randint(VOCABULARY, (2, length))
        with torch.profiler.profile() as profile:
            job.work()
        own = [e.name for e in profile.events() if re.search(r"= comm\.(all|reduce)_", e.name)]
        order = tuple(re.sub(r"%\w+| {.*", "", name) for name in own)
        dist.all_gather_object(both := [None, None], order)
        assert both[0] == both[1]
        orders.add(order)
        job.optimizer.step()
        job.optimizer.zero_grad()
    assert len(orders) == 3  # cautious, and one for each length that was the longest so far


@pytest.mark.slow
def test_ranks_with_other_lengths_issue_the_same_collectives():
    on_ranks(2, uneven_lengths)


def lower_precision(rules, options, tolerance, sign):
    torch.manual_seed(0)
    reference = models.llama()
    reference.model.norm.weight.requires_grad_(False)
    model = regraft.compile(copy.deepcopy(reference), rules, options=SHARD_ALL | options)
    for trained in (reference, model):
        for _ in range(2):  # the second step spends the budget
            trained.zero_grad()
            next_token(trained, torch.Generator().manual_seed(0)).backward()
    errors = [
        (whole(p.grad) - q.grad).norm() / q.grad.norm()
        for p, q in zip(model.parameters(), reference.parameters(), strict=True)
        if q.requires_grad
    ]
    assert 1e-4 < max(errors) < tolerance
    assert {p.dtype for p in [*model.parameters(), *model.buffers()]} == {torch.float32}
    assert re.search(sign, regraft.report(model).graphs[0])
    assert {"bucket_gathers", "keep_gathered"} <= set(regraft.report(model).fired)


@pytest.mark.parametrize(
    ("rules", "options", "sign"),
    [
        ("mixed_precision", {}, r"aten\.mm\(.*: bf16"),
        ("mixed_precision", {"reduce_dtype": "bf16"}, r"reduce_scatter.*dtype=f32"),
        (ROOT / "docs/examples/gather_8bit.rules", {}, r"all_gather.*: i8"),
    ],
)
def test_fewer_bits_give_nearly_the_same_gradients(rules, options, sign):
    on_ranks(2, lower_precision, [*SCHEDULED, rules], options, 0.03, sign)


def tuned(folder):
    file = folder / "profile.json"
    model = train_like_one_process(models.llama, next_token, SCHEDULED, steps=1)
    with pytest.raises(regraft.Error, match="none ran"), regraft.profile(model):
        pass
    with regraft.profile(model, save=file if dist.get_rank() == 0 else None):
        for step in range(2):
            next_token(model, torch.Generator().manual_seed(step + dist.get_rank())).backward()
    next_token(model, torch.Generator()).backward()
    profile = json.loads(file.read_text())
    assert set(profile["hardware"]) == {
        "flops",
        "memory_bandwidth",
        "link_latency",
        "link_bandwidth",
    }
    assert min(profile["hardware"].values()) > 0
    assert any(name.startswith("aten.mm(f32[") for name in profile["operators"])

    # Only the first rank's file counts, and there a message is too cheap to save.
    profile["hardware"]["link_latency"] = 1e-12
    own = folder / f"rank{dist.get_rank()}.json"
    own.write_text(json.dumps(profile))
    own = own if dist.get_rank() == 0 else None
    other = regraft.compile(models.llama(), SCHEDULED, options=SHARD_ALL, profile=own)
    next_token(other, torch.Generator()).backward()
    assert "all_gather_many" in collectives(model)
    assert "all_gather_many" not in collectives(other)
    with pytest.raises(regraft.Error, match="cannot read"):
        regraft.compile(models.llama(), SCHEDULED, profile=folder / "gone.json")


@pytest.mark.slow
def test_a_profile_is_agreed_saved_and_reused(tmp_path):
    on_ranks(2, tuned, tmp_path)
