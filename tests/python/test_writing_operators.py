"""The user's operators that write their arguments."""

import pytest
import torch

import regraft
from models import WIDTH, Pair, squared
from ranks import like_one_process, on_ranks, steps

library = torch.library.Library("writing", "DEF")
library.define("count(Tensor(a!) total, Tensor x) -> ()")
library.impl("count", lambda total, x: total.add_(x.sum(0)) is None or None, "CPU")
torch.library.register_fake("writing::count", lambda total, x: None)


@torch.library.custom_op("writing::triple", mutates_args=["out"])
def triple(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(3 * x)


@torch.library.custom_op("writing::spread", mutates_args=["outs"])
def spread(x: torch.Tensor, outs: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    for i, out in enumerate(outs):
        out.add_(x, alpha=i + 1)
    return x.sin(), x.cos()


spread.register_fake(lambda x, outs: (torch.empty_like(x), torch.empty_like(x)))


class Triple(torch.autograd.Function):
    """As a hand-written kernel is wrapped."""

    @staticmethod
    def forward(context, x):
        triple(x, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(context, gradient):
        triple(gradient, out := torch.empty_like(gradient))
        return out


def counting(m, x):
    torch.ops.writing.count(m.total, x)
    return m.a(x) * m.total


def on_views(m, x):
    first, second = x.clone(), x.clone()
    sine, cosine = spread(x[:, 1:3], [first[:, :2], second[:, 3:]])
    return m.a(first) * m.b(second) + (sine * cosine).sum()


def first_output(model, generator):
    return model(torch.randn(4, WIDTH, generator=generator))[0].square().mean()


def two_outputs(m, x):
    hidden = m.a(x)
    return Triple.apply(hidden), m.b(hidden)


def trains_alike(forward, loss=squared, **others):
    def build():
        (model := Pair(forward)).register_buffer("total", torch.zeros(WIDTH), persistent=False)
        return model

    return regraft.report(like_one_process(build, lambda m, r: steps(m, r, loss), **others))


@pytest.mark.parametrize("forward", [counting, on_views])
def test_buffers_views_and_lists(forward):
    told = trains_alike(forward)
    assert (told.uncompiled, "writing." in told.graphs[0]) == ([], True)


def in_both_directions():
    rules, least = ["zero3", "schedule", "simplify", "recompute"], {"memory_budget": "min"}
    for loss in (squared, first_output):
        told = trains_alike(two_outputs, loss, rules=rules, options=least)
        assert not told.uncompiled


def test_in_forward_and_backward_on_ranks():
    on_ranks(2, in_both_directions)


def test_one_that_writes_what_it_also_reads_is_left_uncompiled():
    def forward(m, x):
        spread(y := x.clone(), [y[:], y[:]])
        return m.a(y)

    with pytest.warns(UserWarning, match="shares memory with another"):
        trains_alike(forward)
