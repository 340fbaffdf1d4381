"""Tracing changes nothing that forward or backward does."""

import functools
import logging
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import regraft
from models import WIDTH, Pair, squared
from ranks import compiled, in_turn, like_one_process, on_ranks, seeded, steps

logger = logging.getLogger("testing.tracing")


def batch(generator):
    return torch.randn(4, WIDTH, generator=generator)


def trains_alike(function, loss=squared, rules=("zero3", "schedule"), **others):
    return like_one_process(lambda: Pair(function), lambda m, r: steps(m, r, loss), rules, **others)


def shuffled():
    random.shuffle(order := list(range(WIDTH)))
    return order


@functools.lru_cache
def remembered_noise():
    return torch.randn(WIDTH)


OWN = random.Random(0)
DRAWS = {
    "sample": lambda x: x[:, random.sample(range(WIDTH), WIDTH)],
    "shuffle": lambda x: x[:, shuffled()],
    "numbers": lambda x: x.roll(random.randint(1, 4), 1) * random.random() + random.gauss(0, 1),
    "own generator": lambda x: x * OWN.uniform(0, 1),
    "numpy": lambda x: x[:, np.random.permutation(WIDTH)] * np.random.beta(1, 1),
    "numpy's uniform": lambda x: x * torch.as_tensor(np.random.rand(WIDTH)).float(),
    "unused": lambda x: (nn.functional.dropout(x), torch.randn(3), x * torch.rand_like(x))[2],
    "dropout": nn.functional.dropout,
    "cached": lambda x: x * remembered_noise(),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_follow_the_generators(draw):
    def loop(model, ranks):
        for seed in (random.seed, OWN.seed, np.random.seed, torch.manual_seed):
            seed(3)
        remembered_noise.cache_clear()
        steps(model, ranks, squared)
        with torch.no_grad():
            output = model(torch.ones(4, WIDTH))
        return output, random.random(), OWN.random(), np.random.rand(), torch.rand(1)

    model = like_one_process(lambda: Pair(lambda m, x: m.b(DRAWS[draw](m.a(x)))), loop)
    assert regraft.report(model).graphs


def through_data(m, x):
    (hidden := 3 * m.a(x)).data.round_()
    return m.b(hidden)


def hooked_inside(m, x):
    (hidden := m.a(x)).register_hook(torch.neg)
    return m.b(hidden)


def with_a_note(m, x):
    if not hasattr(m.a.weight, "first"):
        m.a.weight.first = m.a.weight.detach().clone()
    return m.b(m.a(x) @ m.a.weight.first)


def tying(m, x):
    m.b.weight = m.a.weight
    return m.b(m.a(x))


FORWARDS = [
    *(through_data, hooked_inside, with_a_note, tying),
    lambda m, x: m.a(x) * (1 + isinstance(m.a.weight, nn.Parameter)),
    lambda m, x: (m.a(x), m.a.weight, m.b.weight.T[1:3], *m.b.bias.chunk(2)),
    lambda m, x: ((h := m.a(x)), h.view(-1), h.detach(), *h.split(2), x),
]


def unusual_forwards():
    for forward in FORWARDS:
        trains_alike(forward)


def test_unusual_forwards_in_one_process():
    unusual_forwards()
    trains_alike(lambda m, x: m.a(x) * (1 + (m.a.weight.grad is None)), accumulated)


def accumulated(model, generator):
    squared(model, generator).backward()
    return squared(model, generator)


def test_an_assertion_in_forward_fails_at_the_first_call():
    def forward(m, x):
        assert x.isfinite().all(), "a bad batch"
        return m.a(x)

    with pytest.raises((AssertionError, RuntimeError), match="a bad batch"):
        compiled(Pair(forward))(torch.full((WIDTH,), torch.nan))


def test_a_checkpoint_repeats_its_writes_in_backward():
    def forward(m, x):
        return checkpoint(lambda y: m.b(m.norm(y)).tanh(), m.a(x), use_reentrant=False)

    def loop(model, ranks):
        steps(model, ranks, squared)
        return dict(model.named_buffers())

    with pytest.warns(UserWarning, match="a checkpoint writes a buffer"):
        like_one_process(lambda: Pair(forward, norm=nn.BatchNorm1d(WIDTH)), loop)


def called_from_uncompiled_code():
    def looping(m, x):
        for _ in range(2):
            x = m.scaling(x)
            torch._dynamo.graph_break()
        return x

    class Scaling(nn.LayerNorm):
        def forward(self, x):
            return x * self.weight

    squared(model := compiled(Pair(looping, scaling=Scaling(WIDTH)), ["ddp"]), None)
    assert any("aten.mul" in graph for graph in regraft.report(model).graphs)


def test_a_weight_that_shares_its_parameters_memory_is_not_taken_for_written():
    on_ranks(1, called_from_uncompiled_code)


def test_a_float32_region_has_a_float32_backward():
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.b(m.a(x))

    trains_alike(forward, torch.autocast("cpu", torch.bfloat16)(squared), tolerance=1e-6)


def test_logging_is_kept_and_does_not_break_the_graph(caplog):
    def block(m, x):
        logger.warning("in a %s", "checkpoint")
        return m.a(x)

    def forward(m, x):
        logger.debug("the input is %s", x)
        logger.error(f"{m.word} call of %d rows", len(x))
        return m.b(checkpoint(block, m, x, use_reentrant=False))

    model = compiled(Pair(forward, word="first"))
    for word in ("first", "first", "last"):
        model.word = word
        model(torch.ones(WIDTH))
    records = [record for record in caplog.records if record.name == logger.name]
    said = [record.getMessage() for record in records]
    assert said[::2] == [f"{word} call of 5 rows" for word in ("first", "first", "last")]
    assert said[1::2] == ["in a checkpoint"] * 3
    assert not regraft.report(model).uncompiled
    assert {record.funcName for record in records} == {"forward", "block"}


def with_activations(m, x):
    first = m.a(x).tanh()
    second = nn.functional.dropout(m.b(first), 0.2) + first
    return m.a(second) + first, second, first, first[:2]


def asking_for_activations():
    seen = []

    def hooked(model, generator):
        output, second, first, rows = model(batch(generator))
        first.register_hook(lambda gradient: -gradient)
        second.register_hook(lambda gradient: gradient.flip(0))
        return output.square().mean() + second.sum() + rows.sum()

    def retained(model, generator):
        output, _, first, _ = model(batch(generator))
        first.retain_grad()
        seen.append(first)
        return output.square().mean()

    def asked(model, generator):
        output, second, first, _ = model(batch(generator))
        slopes = torch.autograd.grad(output.sum(), [first, second], retain_graph=True)
        return (output * sum(slopes)).mean()

    def loop(model, ranks):
        seen.clear()
        for loss in (hooked, retained, asked, squared):

            def reseeded(model, generator, loss=loss):
                torch.manual_seed(generator.initial_seed())
                return loss(model, generator)

            steps(model, ranks, reseeded, count=1)
        return seen[list(ranks).index(dist.get_rank())].grad * len(ranks)

    model = like_one_process(lambda: Pair(with_activations), loop)
    (note,) = regraft.report(model).uncompiled
    assert "returned activation" in note


def second_derivatives():
    def penalty(model, generator):
        score = model(x := batch(generator).requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + slope.square().mean()

    def forward(m, x):
        hidden = m.norm(m.a(x)).tanh() + 1
        torch._dynamo.graph_break()
        hidden *= m.a.bias
        return m.b(hidden).sin()

    def forces(m, x):
        with torch.enable_grad():
            energy = m.b(m.a(x.requires_grad_()).tanh()).sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    def hessian_times_vector(model, ranks):
        weights = list(model.parameters())
        loss = sum(squared(model, seeded(rank, 0)) for rank in ranks) / len(ranks)
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        return slopes, torch.autograd.grad(sum(s.square().sum() for s in slopes), weights)

    for rules in (["zero3", "schedule"], ["ddp"]):
        build = functools.partial(Pair, forward, norm=nn.BatchNorm1d(WIDTH))
        like_one_process(build, lambda m, r: steps(m, r, penalty, count=2), rules, tolerance=1e-4)
        like_one_process(Pair, hessian_times_vector, rules)
    trains_alike(forces)


def with_a_spare_output(m, x):
    hidden = m.a(x)
    return hidden.tanh(), (m.b(hidden) * 0).sqrt()  # whose slope is infinite


def unused_outputs():
    def first_only(model, generator):
        return model(batch(generator))[0].square().mean()

    def on_one_rank(model, generator):
        output, other = model(batch(generator))
        return output.mean() + (other.square().mean() if generator.initial_seed() == 101 else 0)

    def accumulate(model, ranks):
        with regraft.no_sync(model) if regraft.is_compiled(model) else torch.enable_grad():
            for rank in ranks:
                (first_only(model, seeded(rank, 5)) / len(ranks)).backward()
        steps(model, ranks, first_only, count=1)

    for rules in (["zero3", "schedule"], ["ddp", "schedule"]):
        trains_alike(with_a_spare_output, first_only, rules)
        trains_alike(lambda m, x: (m.a(x), m.b(x)), on_one_rank, rules)
        like_one_process(lambda: Pair(with_a_spare_output), accumulate, rules)


def test_an_unused_output_under_another_compiler():
    model = Pair(with_a_spare_output)
    backend = regraft.backend(fw_compiler=lambda graph, examples: graph)
    torch.compile(model, backend=backend)(torch.ones(WIDTH))[0].sum().backward()
    assert model.b.weight.grad is None
    assert model.a.weight.grad.isfinite().all()


def transforms():
    def loop(model, ranks):
        x, weights = batch(seeded(0, 0)), {k: p.detach() for k, p in model.named_parameters()}

        def loss(weights, x):
            return torch.func.functional_call(model, weights, (x,)).square().sum()

        others = {name: nn.Parameter(torch.ones(p.shape)) for name, p in weights.items()}
        found = [
            torch.func.vmap(model)(x),
            torch.func.jacrev(model)(x[0]),
            torch.func.jvp(model, (x,), (x,)),
            torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x),
            loss(others, x),
        ]
        steps(model, ranks, lambda m, g: torch.func.vmap(m)(batch(g)).sum(), count=1)
        steps(model, ranks, squared, count=1)
        return found

    assert regraft.report(like_one_process(Pair, loop)).graphs


@pytest.mark.parametrize(
    "checks",
    [(asking_for_activations, second_derivatives), (unused_outputs, transforms, unusual_forwards)],
)
def test_backward_on_ranks(checks):
    on_ranks(2, in_turn, *checks)


def test_what_cannot_be_run_again_raises():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, gradient):
            return 3 * gradient * context.saved_tensors[0] ** 2

    x, model = (
        torch.ones(WIDTH, requires_grad=True),
        compiled(Pair(lambda m, x: Cube.apply(m.a(x)))),
    )
    with pytest.raises(regraft.Error, match="force_eager"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with torch.compiler.set_stance("force_eager"):
        assert torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].requires_grad

    score = (model := compiled(Pair()))(x).sum()
    with torch.no_grad():
        model.a.bias.add_(1)
    with pytest.raises(regraft.Error, match="changed between forward and backward"):
        torch.autograd.grad(score, x, create_graph=True)


class AsksForAMark(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if hasattr(self.weight, "mark") else 1)


def marking(model, _):
    x = torch.ones(2, 4)
    before = model(x)
    if isinstance(model[0].weight, DTensor):
        assert not regraft.report(model).uncompiled
    model[1].weight.mark = True
    return before, model(x)


def marked_later():
    like_one_process(lambda: nn.Sequential(AsksForAMark(4, 4), AsksForAMark(4, 4)), marking)


def test_asking_a_weight_for_a_mark_breaks_no_graph_until_one_has_it():
    on_ranks(2, marked_later)
