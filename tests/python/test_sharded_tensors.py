"""A compiled model's parameters, gradients and optimizer state behave as a plain model's."""

import copy
import functools
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, distribute_tensor

import habits
import regraft
from models import WIDTH, Pair, squared
from ranks import (
    SHARD_ALL,
    assert_same,
    compiled,
    in_turn,
    like_one_process,
    on_ranks,
    seeded,
    steps,
    whole,
)


def tiny_and_uneven():
    return Pair(
        lambda m, x: m.b(m.a(x).tanh()) * m.scale + m.row,
        scale=nn.Parameter(torch.tensor(1.5)),
        row=nn.Parameter(torch.ones(1)),
    )


def practise(chosen, seed, **settings):
    """Each step has one habit after backward and some before the next step."""

    def loop(model, ranks):
        generator, seen = torch.Generator().manual_seed(seed), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
        for step, (after_backward, between_steps) in enumerate(chosen):
            for rank in ranks:
                (squared(model, seeded(rank, step)) / len(ranks)).backward()
            seen.append(after_backward(model, optimizer, generator))
            optimizer.step()
            optimizer.zero_grad()
            seen += [habit(model, optimizer, generator) for habit in between_steps]
        return seen

    like_one_process(tiny_and_uneven, loop, tolerance=1e-4, **settings)


def random_sequences(seeds, **settings):
    for seed in seeds:
        dice = random.Random(seed)
        chosen = [
            (dice.choice(habits.AFTER_BACKWARD), dice.choices(habits.BETWEEN_STEPS, k=4))
            for _ in range(5)
        ]
        practise(chosen, seed, **settings)


def every_habit_then_random_ones(rules, seeds):
    count = len(habits.AFTER_BACKWARD)
    each = [(late, habits.BETWEEN_STEPS[i::count]) for i, late in enumerate(habits.AFTER_BACKWARD)]
    practise(each, 0, rules=rules)
    random_sequences(seeds, rules=rules)


@pytest.mark.parametrize(
    ("world", "rules", "seeds"),
    [
        (3, ["zero3", "schedule"], range(1, 4)),
        (2, ["ddp"], range(4, 6)),
        pytest.param(2, ["zero3", "schedule"], range(6, 60), marks=pytest.mark.slow),
        pytest.param(3, ["zero1"], range(60, 90), marks=pytest.mark.slow),
    ],
)
def test_random_sequences_of_habits(world, rules, seeds):
    on_ranks(world, every_habit_then_random_ones, rules, seeds)


def on_two_dimensions():
    def build():
        return Pair(
            lambda m, x: m.down_proj(m.up_proj(m.b(m.a(x))).tanh()),
            up_proj=nn.Linear(WIDTH, 6),
            down_proj=nn.Linear(6, WIDTH),
        )

    def loop(model, ranks):
        generator, seen = torch.Generator().manual_seed(0), []
        for rank in ranks:
            (squared(model, seeded(rank, 0)) / len(ranks)).backward()
        for habit in [*habits.AFTER_BACKWARD, *[habits.write_rows, habits.read_statistics] * 4]:
            seen.append(habit(model, None, generator))
        return seen, [parameter.grad for parameter in model.parameters()]

    mesh = init_device_mesh("cpu", (2, 2))
    like_one_process(build, loop, mesh=mesh)
    like_one_process(build, loop, rules=["tensor_parallel", "zero3"], mesh=mesh, sharing=2)


def test_habits_with_replicas_and_with_tensor_parallelism():
    on_ranks(4, on_two_dimensions)


def optimizers():
    def matrices(model):
        return [p for p in model.parameters() if p.dim() == 2]

    makers = [
        lambda m: torch.optim.AdamW(m.parameters(), 0.01, foreach=True),
        lambda m: torch.optim.AdamW(m.parameters(), 0.01, fused=True),
        lambda m: torch.optim.Adagrad(m.parameters(), 0.01),
        lambda m: torch.optim.Adafactor(m.parameters()),
        lambda m: torch.optim.Adafactor(m.parameters(), foreach=True),
        lambda m: torch.optim.Muon(matrices(m), 0.001),
        lambda m: torch.optim.NAdam([*m.parameters(), m.outside], foreach=True),
    ]

    def loop(model, ranks):
        vars(model)["outside"] = torch.ones(2, requires_grad=True)
        for make in makers:
            model.outside.grad = torch.ones(2)
            steps(model, ranks, squared, make(model), count=2)
            model.zero_grad()
        return model.outside

    model = like_one_process(tiny_and_uneven, loop, tolerance=2e-4)
    optimizer = torch.optim.AdamW(model.parameters())
    squared(model, None).backward()
    optimizer.step()
    assert optimizer.state[model.a.weight]["exp_avg"].placements == model.a.weight.placements


def test_optimizers():
    on_ranks(2, optimizers)


def scale_gradients():
    model = compiled(Pair())
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 4.0)
    before = whole(model.a.weight).clone()
    scaler.scale(squared(model, None)).backward()
    model.b.weight.grad[-1, 0] = torch.inf  # on the last rank alone
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert torch.equal(whole(model.a.weight), before)


def held_from_before():
    def loop(model, ranks, prepare):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        listed = list(model.parameters())
        steps(model, [0], squared, optimizer)
        prepare(model)
        model.function = lambda m, x: m.b(m.a(x)) @ listed[0]
        steps(model, ranks, squared, optimizer)
        steps(model, ranks, squared, torch.optim.SGD(listed, 0.1))
        later = list(model.parameters())
        model.function = lambda m, x: m.b(m.a(x)) @ later[2]
        steps(model, ranks, squared, optimizer)
        return listed, optimizer.state[model.a.weight]["exp_avg"]

    torch.manual_seed(0)
    plain = copy.deepcopy(model := Pair())
    expected = loop(plain, range(dist.get_world_size()), lambda m: m)
    assert_same(actual := loop(model, [dist.get_rank()], compiled), expected)
    assert actual[1].placements == model.a.weight.placements


class Project(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.t() @ x


def weights_in_the_loss():
    def as_documented(weight):
        placed = isinstance(weight, DTensor)
        return weight.full_tensor(grad_placements=[Partial("avg")]) if placed else weight

    uses = [
        lambda x, weight: x @ weight,
        lambda x, weight: x @ (weight.full_tensor() if isinstance(weight, DTensor) else weight),
        lambda x, weight: x @ as_documented(weight),
        lambda x, weight: x * weight[1] + weight.abs().sum(),
        Project.apply,
    ]

    def loop(model, ranks):
        for use in uses:

            def loss(model, generator, use=use):
                x = model(torch.randn(4, WIDTH, generator=generator))
                return use(x, model.a.weight).square().mean()

            steps(model, ranks, loss, count=1)

    for rules in (["zero3"], ["ddp"]):
        like_one_process(Pair, loop, rules=rules)


def differing_ranks():
    for rules in (["zero3"], ["ddp"]):
        model, rank = compiled(Pair(), rules), dist.get_rank()
        weight = model.a.weight
        torch.manual_seed(0)
        first = torch.empty(WIDTH, WIDTH).normal_()
        torch.manual_seed(rank)
        nn.init.normal_(weight)
        assert torch.equal(whole(weight), first)
        with pytest.raises(regraft.Error, match=r"different values to a\.weight"):
            weight.data.copy_(torch.full((WIDTH, WIDTH), float(rank)))
        with pytest.raises(RuntimeError, match="leaf Variable"):
            weight[0] = 1
        with pytest.raises(ValueError, match="read-only"):
            weight.detach().numpy()[0] = 1
        assert torch.equal(whole(weight), first)
        weight.data[rank] = 7
        first[: dist.get_world_size()] = 7
        assert torch.equal(whole(weight), first)


def as_a_dtensor(folder):
    model = compiled(Pair())
    weight, ones = model.a.weight, torch.ones(WIDTH, WIDTH)
    weight.data.copy_(distribute_tensor(ones, weight.device_mesh, weight.placements))
    squared(model, None).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if dist.get_rank() == 0:  # none of these communicates
        assert norm.item() == norm.full_tensor() > 0
        assert "Shard" in repr(weight)
        copy.deepcopy(model)
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    weight.data.zero_()
    dcp.load(model.state_dict(), checkpoint_id=folder)
    assert torch.equal(whole(weight), ones)


def shared_memory():
    def tied(view):
        model = Pair()
        model.b.weight.data = view(model.a.weight.data)
        return model

    for view, rules in ((torch.detach, ["zero3"]), (torch.t, ["ddp"])):
        with pytest.raises(regraft.Error, match=r"a\.weight and b\.weight share memory"):
            compiled(tied(view), rules)
    model = compiled(tied(torch.detach), ["ddp"])
    steps(model, [dist.get_rank()], squared, count=1)
    assert_same(model.a.weight, model.b.weight)

    model = Pair()
    model.a.weight.data, model.b.weight.data = torch.randn(WIDTH, 2 * WIDTH).chunk(2, 1)
    with pytest.raises(regraft.Error, match=r"cannot share the memory of a\.weight"):
        Pair().a.weight.data = compiled(model).a.weight.data


def test_uses_of_parameters_outside_forward(tmp_path):
    checks = scale_gradients, held_from_before, weights_in_the_loss, differing_ranks, shared_memory
    on_ranks(2, in_turn, *checks, functools.partial(as_a_dtensor, tmp_path))


def write_before_backward():
    def fused(model):
        model.b.weight.grad = torch.ones_like(model.b.weight)
        torch.optim.AdamW([model.b.weight], fused=True).step()

    def foreach(model):
        model.b.weight.grad = torch.ones_like(model.b.weight)
        torch.optim.AdamW([model.b.weight], foreach=True).step()

    writes = (
        fused,
        foreach,
        lambda m: m.b.weight.data.mul_(2),
        lambda m: m.b.weight.data[0].add_(1),
    )
    model = compiled(Pair())
    for write in writes:
        loss = squared(model, None)
        write(model)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def loop(model, ranks):
        for write in (*writes, lambda m: setattr(m.b.weight, "data", m.b.weight.data * 2)):
            with regraft.no_sync(model) if regraft.is_compiled(model) else torch.enable_grad():
                for micro in range(3):
                    for rank in ranks:
                        (squared(model, seeded(rank, micro)) / len(ranks)).backward()
                write(model)
                yield model(torch.ones(4, WIDTH)).detach()
            model.zero_grad()

    like_one_process(Pair, lambda *given: list(loop(*given)), options=SHARD_ALL)


def test_a_write_that_pytorch_does_not_count_is_noticed():
    on_ranks(2, write_before_backward)
