"""What would make several models of one, with no collective to notice it."""

import functools

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import regraft
from models import WIDTH, Pair, squared
from ranks import assert_same, compiled, in_turn, like_one_process, on_ranks, seeded, steps

DIFFERENT = r"changed a\.weight in different ways"


def own_numbers(folder):
    rank = dist.get_rank()

    def step(model, rate=0.1, **settings):
        torch.optim.AdamW([model.a.weight], rate, **settings).step()

    def through_a_result(model):
        model.a.weight.data = model.a.weight.data - (rank - 2) * model.a.weight.grad

    def through_the_gradient(model):
        model.a.weight.grad.add_(torch.tensor(float(rank)))
        step(model)

    faults = [
        lambda m: m.a.weight.data.fill_(rank),
        lambda m: rank or m.a.weight.data.neg_(),
        lambda m: rank or step(m),
        lambda m: step(m, 0.1 + rank),
        lambda m: step(m, 0.1 + rank, foreach=True),
        lambda m: step(m, 0.1 + rank, fused=True),
        through_a_result,
        through_the_gradient,
    ]
    for rules in (["zero3"], ["ddp"]):
        model = compiled(Pair(), rules)
        for fault in faults:
            model.zero_grad()
            squared(model, None).backward()
            fault(model)
            with pytest.raises(regraft.Error, match=DIFFERENT):
                squared(model, None)
        faults[0](model)
        with pytest.raises(regraft.Error, match=DIFFERENT):
            regraft.export(model, folder)
        model.a.weight.data.mul_(float("nan"))
        squared(model, None)


def one_rank_keeps_an_average():
    model, average = compiled(Pair(), ["ddp"]), compiled(Pair(), ["ddp"])
    for _ in range(2):
        steps(model, [dist.get_rank()], squared, count=1)
        if dist.get_rank() == 0:
            with torch.no_grad():
                for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                    mean.lerp_(parameter, 0.5)
                assert squared(average.eval(), None).isfinite()


def each_rank_steps_some_weights():
    def loop(model, ranks):
        if regraft.is_compiled(model):
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        else:
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
        steps(model, ranks, squared, optimizer)

    like_one_process(Pair, loop, ["ddp"])
    with pytest.raises(regraft.Error, match="in different ways"):
        loop(compiled(Pair()), [dist.get_rank()])


def a_parameter_outside_the_model():
    def loop(model, ranks, start=1.0):
        temperature = nn.Parameter(torch.full((WIDTH,), start))

        def loss(model, generator):
            return (model(torch.randn(4, WIDTH, generator=generator)) * temperature).square().mean()

        steps(model, ranks, loss, torch.optim.SGD([*model.parameters(), temperature], 0.1))
        return temperature

    like_one_process(Pair, loop)
    with pytest.raises(regraft.Error, match="not in the compiled model, and differs"):
        loop(compiled(Pair()), [dist.get_rank()], float(dist.get_rank()))


def statistics_without_backward(folder):
    model = compiled(Pair(lambda m, x: m.norm(x), norm=nn.BatchNorm1d(WIDTH)), ["ddp"])
    batches = [torch.randn(4, WIDTH, generator=seeded(rank, 0)) for rank in range(2)]
    torch.optim.swa_utils.update_bn([batches[dist.get_rank()]], model)
    regraft.export(model, folder)
    saved = load_file(folder / "model.safetensors")["norm.running_mean"]
    assert_same(saved, torch.cat(batches).mean(0))


def test_ranks_stay_one_model_or_raise(tmp_path):
    checks = one_rank_keeps_an_average, each_rank_steps_some_weights, a_parameter_outside_the_model
    saving = (functools.partial(f, tmp_path) for f in (own_numbers, statistics_without_backward))
    on_ranks(2, in_turn, *checks, *saving)
