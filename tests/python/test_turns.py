"""Ranks that take different ways through a model train as one process does."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import regraft
from conftest import slow
from models import WIDTH, Pair
from ranks import assert_same, compiled, in_turn, like_one_process, on_ranks, seeded, steps
from test_faults import all_raise

uncompiled = torch.compiler.disable


def with_a_break(m, x):
    x = m.a(x)
    if m.way:
        torch._dynamo.graph_break()
    return m.b(x)


def looping(m, x):
    for _ in range(m.way):
        x = m.a(x).tanh()
    return m.b(x)


def reentrant(m, x):
    """Where it is not compiled, each checkpoint has a backward pass of its own."""

    def last(y):
        if m.way:
            torch._dynamo.graph_break()
        return m.b(y)

    x = checkpoint(m.a, x, use_reentrant=True)
    return checkpoint(last, x, use_reentrant=True)


FORWARDS = [
    lambda m, x: m.a(x) if m.way else m.b(x),
    with_a_break,
    looping,
    lambda m, x: m.b(x) if m.way else uncompiled(m.b)(m.a(x)),
    uncompiled(lambda m, x: m.b(m.a(x)) if m.way else m.a(x)),
    reentrant,
]


def loss_on_its_way(model, generator):
    """The ranks go alike for a while, so that they come to expect each other's collectives."""
    rank, step = divmod(generator.initial_seed(), 100)
    model.way = rank if step in (0, 4) else 1 - rank % 2 if step == 5 else 0
    return model(torch.randn(4, WIDTH, generator=generator, requires_grad=True)).square().mean()


def other_ways(rules, options=None, shape=None, tolerance=2e-5):
    mesh = shape and dist.init_device_mesh("cpu", shape)
    for forward in FORWARDS:
        like_one_process(
            lambda forward=forward: Pair(forward),
            lambda m, r: steps(m, r, loss_on_its_way, count=7),
            rules,
            options,
            tolerance,
            mesh=mesh,
        )


@pytest.mark.parametrize(
    ("world", "settings"),
    [
        (2, [["zero3", "schedule"]]),
        (3, [["ddp"]]),
        slow(3, [["zero3", "schedule"], {"memory_budget": "min"}]),
        slow(2, [["zero2", "schedule"], {"min_shard_bytes": 0}]),
        slow(2, [["zero3", "schedule"], {"param_dtype": "bf16"}, None, 2e-2]),
        slow(2, [["zero3", "recompute", "offload_parameters"], {"memory_budget": "min"}]),
        slow(2, [["zero3", "schedule", "recompute"]]),
        slow(4, [["zero3", "schedule"], None, (2, 2)]),
    ],
)
def test_other_ways(world, settings):
    on_ranks(world, other_ways, *settings)


def accumulating(rules):
    def loop(model, ranks):
        found = []
        for last in (4, 5, 2):
            for step in (0, 1, last):
                holds = regraft.is_compiled(model) and step != last
                with regraft.no_sync(model) if holds else contextlib.nullcontext():
                    for rank in ranks:
                        (loss_on_its_way(model, seeded(rank, step)) / len(ranks)).backward()
            found.append([parameter.grad for parameter in model.parameters()])
            model.zero_grad()
        return found

    for forward in (FORWARDS[0], FORWARDS[3], reentrant):
        options = {} if "ddp" in rules else {"min_shard_bytes": 0}
        like_one_process(lambda forward=forward: Pair(forward), loop, rules, options)


@pytest.mark.parametrize("rules", [["ddp"], ["zero1", "schedule"], slow(["zero3", "schedule"])])
def test_other_ways_in_an_accumulation(rules):
    on_ranks(2, accumulating, rules)


def evaluating():
    def loop(model, ranks):
        with torch.no_grad():
            return loss_on_its_way(model.eval(), seeded(dist.get_rank(), 0))

    like_one_process(lambda: Pair(looping), loop)


def refusing():
    model, own = compiled(Pair(FORWARDS[0])), seeded(dist.get_rank(), 0)
    weights = list(model.parameters())
    all_raise(
        lambda: torch.autograd.grad(loss_on_its_way(model, own), weights, allow_unused=True),
        "the ranks have taken different ways",
        "call backward()",
    )
    hook = model.a.weight.register_hook(torch.neg)
    all_raise(lambda: loss_on_its_way(model, own).backward(), "whole gradient of a.weight")
    hook.remove()
    model.zero_grad()
    loss_on_its_way(model, own).backward()
    first = model.a.weight.grad.full_tensor()
    dist.broadcast(first, 0)
    assert_same(model.a.weight.grad, first)


def test_evaluation_and_what_cannot_take_turns():
    on_ranks(2, in_turn, evaluating, refusing)
