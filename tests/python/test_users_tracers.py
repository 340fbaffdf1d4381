"""A user's own torch.compile, torch.export or torch.jit meets a compiled model."""

import functools

import pytest
import torch

import regraft
from models import WIDTH, Pair, squared
from ranks import compiled, in_turn, like_one_process, on_ranks, steps

theirs = functools.partial(torch.compile, backend="aot_eager")


def around_the_model(model, ranks):
    steps(theirs(model), ranks, squared)


def around_the_loss(model, ranks):
    loss = theirs(lambda x: model(x).square().mean() + model.a.weight.square().sum())
    steps(model, ranks, lambda _, generator: loss(torch.randn(4, WIDTH, generator=generator)))


def around_a_layer(model, ranks):
    model.a.compile(backend="aot_eager")
    steps(model, ranks, squared)


def around_the_optimizer(model, ranks):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    optimizer.step = theirs(optimizer.step)
    steps(model, ranks, squared, optimizer)


def train():
    for loop in (around_the_model, around_the_loss, around_a_layer, around_the_optimizer):
        torch.compiler.reset()
        like_one_process(Pair, loop)


def export():
    model, inputs = compiled(Pair()), (torch.ones(1, WIDTH),)
    for tracer in (torch.export.export, torch.jit.trace):
        with pytest.raises(regraft.Error, match="cannot be exported or traced"):
            tracer(model, inputs)


def test_they_give_the_plain_result_or_say_what_to_do():
    on_ranks(2, in_turn, train, export)
