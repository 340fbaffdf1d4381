"""`regraft.no_sync`, and that no gathered weight is ever stale."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist

import regraft
from conftest import slow
from models import Pair, squared
from ranks import assert_same_weights, collectives, on_ranks, whole

# The weights are sharded, and the biases are not.
OPTIONS = {"min_shard_bytes": 32}
SETS = (["zero1"], ["zero2"], ["zero3", "schedule"], ["ddp"])


def twins(rules, build=Pair, mesh=None):
    torch.manual_seed(0)
    reference = build()
    options = {} if "ddp" in rules else OPTIONS
    return reference, regraft.compile(copy.deepcopy(reference), rules, mesh, options)


def play(script, rules, make_optimizer, build=Pair, mesh=None):
    """`script(backward, optimizer, no_sync)` must do to the ranks what it does to one process."""
    reference, model = twins(rules, build, mesh)
    for trained, ranks in ((reference, range(dist.get_world_size())), (model, [dist.get_rank()])):
        generators = [torch.Generator().manual_seed(rank) for rank in ranks]

        def backward(trained=trained, generators=generators):
            for generator in generators:
                (squared(trained, generator) / len(generators)).backward()

        no_sync = functools.partial(regraft.no_sync, model)
        script(
            backward,
            make_optimizer(trained.parameters()),
            no_sync if trained is model else contextlib.nullcontext,
        )
    assert_same_weights(model, reference)


def usual(backward, optimizer, no_sync):
    for count in (3, 0, 1, 3):
        with no_sync():
            for _ in range(count):
                backward()
        backward()
        optimizer.step()
        optimizer.zero_grad()


def unusual(backward, optimizer, no_sync):
    backward()  # its mean must count once
    with no_sync():
        backward()
    backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    with no_sync():
        backward()
        optimizer.zero_grad()  # drops the sums too
        backward()
        backward()
        optimizer.step()  # on sums that were never reduced, and under gathered weights
        optimizer.zero_grad()
        backward()
        with torch.no_grad():
            optimizer.param_groups[0]["params"][0].mul_(0.5)
        backward()
    backward()
    optimizer.step()


def optimizers(kind):
    adam = functools.partial(torch.optim.AdamW, lr=0.05, eps=1e-3, **{kind: True})
    for rules in SETS:
        for script in (usual, unusual):
            play(script, rules, adam)


@pytest.mark.parametrize("kind", [slow("foreach"), "fused"])
def test_accumulation_matches_one_process(kind):
    on_ranks(2, optimizers, kind)


def tied_across_graphs():
    def forward(m, x):
        x = torch.compiler.disable(m.b)(m.a(x))
        return m.a(m.b(x.tanh()))

    mesh = dist.init_device_mesh("cpu", (2, 2))
    play(usual, ["zero1"], functools.partial(torch.optim.SGD, lr=0.1), lambda: Pair(forward), mesh)


def test_a_weight_in_several_graphs_and_in_uncompiled_code_on_two_dimensions():
    on_ranks(4, tied_across_graphs)


def partial_passes():
    def play_out(model, no_sync, hooked):
        def loss():
            x = torch.ones(1, 5, requires_grad=True)
            return model(x).sum(), x

        if hooked:
            model.a.bias.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        with no_sync():
            loss()[0].backward()
            torch.autograd.grad(*loss())
            loss()[0].backward(inputs=list(model.a.parameters()))
        torch.autograd.grad(*loss())
        loss()[0].backward(inputs=list(model.b.parameters()))
        (own,) = torch.autograd.grad(loss()[0], model.a.weight)
        loss()[0].backward()
        return [whole(gradient) for gradient in (own, *(p.grad for p in model.parameters()))]

    for hooked in (True, False):
        reference, model = twins(["zero1"])
        actual = play_out(model, functools.partial(regraft.no_sync, model), hooked)
        torch.testing.assert_close(actual, play_out(reference, contextlib.nullcontext, hooked))
    with regraft.no_sync(model), pytest.raises(regraft.Error, match=r"autograd\.grad cannot"):
        torch.autograd.grad(squared(model, None), model.a.weight)


def test_hooks_and_passes_that_accumulate_only_some_gradients():
    on_ranks(2, partial_passes)


def messages():
    def sent(model):
        with torch.profiler.profile() as profile:
            squared(model, torch.Generator()).backward()
        return sum(event.name == "comm::message" for event in profile.events())

    _, model = twins(["zero1"])
    with regraft.no_sync(model):
        assert [sent(model), sent(model)] == [2, 0]
        assert collectives(model) == ["all_gather_once"] * 2
    assert sent(model) == 6
    assert all(p.grad.placements == p.placements for p in model.parameters())


def test_inside_no_sync_zero1_communicates_once():
    on_ranks(2, messages)


def test_one_process_accumulates_too():
    reference, model = twins(["zero1"])
    for trained in (reference, model):
        with regraft.no_sync(model):
            squared(trained, torch.Generator()).backward()
        squared(trained, torch.Generator()).backward()
    torch.testing.assert_close(model.a.weight.grad, reference.a.weight.grad)
    with pytest.raises(regraft.Error, match=r"takes a model from regraft\.compile"):
        regraft.no_sync(reference)
    with pytest.raises(regraft.Error, match="not for a model's rules"):
        regraft.compile(reference, ["zero1", "no_sync"])
