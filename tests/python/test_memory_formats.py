"""Forward gets a parameter with the strides that it has in the plain model."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regraft
from ranks import compiled, in_turn, like_one_process, on_ranks, steps


class Convolution(nn.Module):
    def __init__(self, size=3, how="compiled"):
        super().__init__()
        self.layer, self.how = nn.Conv2d(3, 5, size), how
        self.scale = nn.Parameter(torch.rand(5, 2).t())

    def forward(self, x):
        if self.how == "checkpointed":
            return checkpoint(self.rows, x, use_reentrant=False)
        return torch.compiler.disable(self.rows)(x) if self.how == "uncompiled" else self.rows(x)

    def rows(self, x):
        """Neither view is possible on contiguous weights."""
        return self.layer(x).permute(0, 2, 3, 1).view(len(x), -1) * self.scale.t().view(-1)[1]


def loss(model, generator):
    return model(torch.randn(2, 3, 6, 6, generator=generator)).square().mean()


def last(model):
    return model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("size", [1, 3])
def test_in_one_process(size):
    model = like_one_process(lambda: last(Convolution(size)), lambda m, r: steps(m, r, loss))
    assert not regraft.report(model).uncompiled


def test_dropout_draws_in_the_same_order():
    plain, results = last(nn.Sequential(nn.Conv2d(3, 5, 3), nn.Dropout())), []
    for model in (plain, compiled(copy.deepcopy(plain))):
        torch.manual_seed(0)
        results.append(model(torch.ones(2, 3, 6, 6)))
    torch.testing.assert_close(*results, check_stride=True)


def sharded():
    for how in ("compiled", "checkpointed", "uncompiled"):
        like_one_process(lambda h=how: last(Convolution(how=h)), lambda m, r: steps(m, r, loss))


def converted_later_and_copied():
    def loop(model, ranks):
        steps(last(model), ranks, loss)
        return loss(copy.deepcopy(model), torch.Generator()).detach()

    like_one_process(Convolution, loop)


def test_on_ranks():
    on_ranks(2, in_turn, sharded, converted_later_and_copied)
