"""Recomputation and the three offloads, on live models."""

import contextlib
import copy
import functools
import re
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import regraft
from conftest import slow
from models import WIDTH, Pair, llama, next_token, squared
from ranks import SHARD_ALL, assert_same_weights, on_ranks, train_like_one_process, whole
from regraft._runtime import is_offloaded
from tensor_memory import peak_of_step
from test_scheduling import SCHEDULED, wide_llama

OFFLOADS = ["offload_activations", "offload_optimizer", "offload_parameters"]
LEAST = {"memory_budget": "min", "min_offload_bytes": 0}


def files_under(folder):
    """They have no names. A listing could catch another rank's file just as it is made."""
    own = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    assert all(line.endswith("(deleted)") for line in own)
    return len(own)


def alone(name, mark, folder):
    model = train_like_one_process(llama, next_token, [name], LEAST | {"offload_dir": folder})
    assert all(mark in graph for graph in regraft.report(model).graphs)


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("recompute", "recomputed"),
        slow("offload_activations", "comm.offload"),
        slow("offload_parameters", "comm.fetch"),
    ],
)
def test_each_set_trains_like_one_process(name, mark, tmp_path):
    on_ranks(2, alone, name, mark, tmp_path)


def accumulate(rules, options, folder):
    """The number of batches differs from step to step, and their lengths from rank to rank."""
    torch.manual_seed(0)
    reference = llama(layers=1)
    options = LEAST | options | {"offload_dir": folder}
    model = regraft.compile(copy.deepcopy(reference), rules, options=options)
    for trained, ranks in ((reference, [0, 1]), (model, [dist.get_rank()])):
        optimizer = torch.optim.AdamW(trained.parameters(), 0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        steps = []
        optimizer.register_step_post_hook(lambda *_, steps=steps: steps.append(1))
        if trained is model:
            regraft.attach(model, optimizer)
        for step, count in enumerate((2, 1, 3)):
            for rank in ranks:
                generator = torch.Generator().manual_seed(10 * step + rank)
                with regraft.no_sync(model):
                    for _ in range(count - 1):
                        (next_token(trained, generator) / len(ranks)).backward()
                (next_token(trained, generator) / len(ranks)).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        assert len(steps) == 3
    assert_same_weights(model, reference)
    assert all(is_offloaded(state["exp_avg"].to_local()) for state in optimizer.state.values())
    own = {is_offloaded(parameter.to_local()) for parameter in model.parameters()}
    assert own == {"offload_parameters" in rules}
    assert files_under(folder) > 0
    del model, trained, optimizer, scheduler
    assert files_under(folder) == 0


@pytest.mark.parametrize(
    ("rules", "options"),
    [slow(["offload_optimizer"], {}), ([*SCHEDULED, "recompute", *OFFLOADS], SHARD_ALL)],
)
def test_offloads_under_uneven_accumulation(rules, options, tmp_path):
    on_ranks(2, accumulate, rules, options, tmp_path / "new")
    assert list((tmp_path / "new").iterdir()) == []


def test_recomputed_dropout_draws_the_same_mask():
    def build():
        block = nn.Sequential(nn.Linear(WIDTH, 9), nn.Dropout(), nn.Tanh(), nn.Linear(9, WIDTH))
        return Pair(lambda m, x: m.b(m.blocks(m.a(x)).sin()), blocks=nn.Sequential(block))

    reference, outcomes = build(), []
    model = regraft.compile(copy.deepcopy(reference), ["recompute"], options=LEAST)
    for each in (reference, model):
        torch.manual_seed(0)
        squared(each, torch.Generator()).backward()
        outcomes.append(([p.grad for p in each.parameters()], torch.rand(1)))
    torch.testing.assert_close(*outcomes)
    assert "random.replay" in regraft.report(model).graphs[0]


def within_budgets(folder):
    rules = [*SCHEDULED, "recompute", *OFFLOADS]
    ids = torch.randint(9, (2, 256 + 32 * dist.get_rank()))

    def run(budget):
        options = {"memory_budget": budget, "offload_dir": folder}
        model = regraft.compile(wide_llama("plain"), rules, options=options)
        optimizer = regraft.attach(model, torch.optim.AdamW(model.parameters()))

        def work():
            model(input_ids=ids, labels=ids).loss.backward()

        work()
        optimizer.step()
        optimizer.zero_grad()
        fired = set(regraft.report(model).fired)
        return peak_of_step(model, optimizer, work), fired

    with pytest.raises(regraft.Error, match="does not fit") as raised:
        run("1KiB")
    least = int(re.search(r"the least that it fits is (\d+)", str(raised.value))[1])
    ladder = ["drop_cheap", "drop_within_block", "offload_activation", "offload_state"]
    levels = []
    for budget in (least, int(1.6 * least), 2**40):
        measured, fired = run(budget)
        print(budget, measured, fired & set(ladder))
        assert measured <= budget
        assert measured > 0.85 * budget or budget == 2**40
        levels.append(sum(rule in fired for rule in [*ladder, "offload_parameter"]))
    assert levels == sorted(set(levels), reverse=True)
    assert (levels[0], levels[-1]) == (5, 0)


@pytest.mark.slow
def test_they_save_only_what_the_budget_requires(tmp_path):
    on_ranks(2, within_budgets, tmp_path)


def on_a_full_disk(folder):
    def limit_files(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    rules = ["zero3", "offload_activations", "offload_optimizer"]
    model = regraft.compile(Pair(), rules, options=LEAST | SHARD_ALL | {"offload_dir": folder})
    optimizer = regraft.attach(model, torch.optim.SGD(model.parameters(), 1.0, momentum=0.9))
    squared(model, torch.Generator()).backward()
    expected = [whole(p - p.grad) for p in model.parameters()]
    limit_files(4 if dist.get_rank() == 0 else resource.RLIM_INFINITY)
    full = f"cannot offload .* to {folder}: File too large"
    with pytest.raises(regraft.Error, match=full) as raised:
        squared(model, torch.Generator())
    assert "error:" not in str(raised.value)
    with pytest.raises(regraft.Error, match=f"^the step is complete, but on rank 0: {full}"):
        optimizer.step()
    limit_files(resource.RLIM_INFINITY)
    torch.testing.assert_close([whole(p) for p in model.parameters()], expected)
    squared(model, torch.Generator()).backward()
    optimizer.step()


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    on_ranks(2, on_a_full_disk, tmp_path)


def in_the_same_chunks(folder):
    """The second rank's shards are shorter or empty. An optimizer may communicate by chunks."""
    chunks = []

    class Noting(torch.optim.Adam):
        def _init_group(self, group, *lists):
            chunks.append([parameter.shape for parameter in group["params"]])
            return super()._init_group(group, *lists)

    sizes = [WIDTH, 1, 3, 1, 2, 1, 64, 3, WIDTH]
    model = nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))
    options = LEAST | SHARD_ALL | {"offload_dir": folder}
    regraft.compile(model, ["zero3", "offload_parameters"], options=options)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer = regraft.attach(model, Noting(model.parameters()))
    optimizer.step()
    dist.all_gather_object(everyones := [None, None], chunks)
    assert everyones[0] == everyones[1]
    assert 1 < len(chunks) < 16


def test_ranks_with_uneven_shards_step_the_same_chunks(tmp_path):
    on_ranks(2, in_the_same_chunks, tmp_path)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("fails", [False, True])
def test_each_parameter_is_stepped_as_often_as_it_is_listed(fails, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("out of pinned memory")

    reference = Pair()
    model = regraft.compile(copy.deepcopy(reference), ["offload_optimizer"], options=LEAST)
    if fails:
        monkeypatch.setattr("regraft._model.offload.Relocation", exhausted)
    for each in (reference, model):
        optimizer = torch.optim.SGD([*each.parameters(), each.a.weight], 0.1)
        if each is model:
            regraft.attach(model, optimizer)
        squared(each, torch.Generator()).backward()
        told = pytest.raises(regraft.Error, match="complete, but on rank 0: out of pinned")
        with told if fails and each is model else contextlib.nullcontext():
            optimizer.step()
    assert_same_weights(model, reference)


def test_attaching_is_checked():
    class Counting(torch.optim.SGD):
        def step(self):
            pass

    class Disguised(torch.optim.SGD):
        step = functools.wraps(torch.optim.SGD.step)(lambda self: None)

    model = regraft.compile(Pair(), ["offload_optimizer"], options=LEAST)
    patched = torch.optim.SGD(model.parameters())
    patched.step = lambda: None
    with pytest.raises(regraft.Error, match="step has been replaced"):
        regraft.attach(model, patched)
    for optimizer in (Counting, Disguised, torch.optim.LBFGS):
        with pytest.raises(regraft.Error, match=f"cannot step a {optimizer.__name__} in chunks"):
            regraft.attach(model, optimizer(model.parameters()))
    with pytest.warns(UserWarning, match="until you call regraft.attach"):
        squared(model, torch.Generator())


def test_recomputation_leaves_running_statistics_alone():
    def build():
        block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())
        return Pair(lambda m, x: m.b(m.blocks(m.a(x))), blocks=nn.Sequential(block))

    train_like_one_process(build, squared, ["recompute"], LEAST)


def test_parameters_that_share_a_buffer_are_all_updated():
    def build():
        torch.manual_seed(0)
        model, flat = Pair(), torch.randn(2, WIDTH, WIDTH)
        model.a.weight, model.b.weight = map(nn.Parameter, flat)
        model.a.bias, model.b.bias = map(nn.Parameter, torch.randn(WIDTH + 1).unfold(0, WIDTH, 1))
        return model

    reference, model = build(), regraft.compile(build(), ["offload_parameters"], options=LEAST)
    for each in (reference, model):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        if each is model:
            regraft.attach(model, optimizer)
        for _ in range(2):
            squared(each, torch.Generator()).backward()
            optimizer.step()
    assert_same_weights(model, reference)
    assert list(map(is_offloaded, model.parameters())) == [True, False, True, False]
