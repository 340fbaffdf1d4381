"""A compiled graph in autograd: its tangents, its saved values, and what it writes or aliases."""

import copy
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regraft
from models import WIDTH, Pair, squared
from ranks import like_one_process, on_ranks, steps

SPLIT_BACKWARD = Path(__file__).parents[2] / "docs/examples/split_backward.rules"


def both(model):
    return regraft.compile(copy.deepcopy(model), []), model


def test_a_tangent_is_laid_out_as_backward_was_traced_for():
    def function(m, x):
        return m.a(x).view(2, 2, WIDTH).permute(2, 0, 1).sin()

    compiled, plain = both(Pair(function))
    x, tangent = torch.randn(4, WIDTH), torch.randn(WIDTH, 2, 2)
    for given in (tangent, tangent.mT, tangent[:1].expand_as(tangent)):
        found, expected = (
            torch.autograd.grad(model(x), model.a.weight, given) for model in (compiled, plain)
        )
        torch.testing.assert_close(found, expected)
    assert not regraft.report(compiled).uncompiled


def test_saved_values_pass_through_hooks_and_go_with_backward():
    model, saved = both(Pair(lambda m, x: m.b(m.a(x).tanh())))[0], []

    def pack(tensor):
        saved.append(weakref.ref(kept := tensor.clone()))
        return kept

    model(torch.ones(4, WIDTH))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
        loss = model(torch.ones(4, WIDTH)).sum()
    loss.backward(retain_graph=True)
    assert len(saved) > 2
    assert all(kept() is not None for kept in saved)
    loss.backward()
    assert all(kept() is None for kept in saved)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_write_to_a_saved_output_is_noticed():
    model = both(Pair(lambda m, x: m.a(x).exp()))[0]
    output = model(torch.ones(4, WIDTH))
    output.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_views_that_a_checkpoint_returns_stay_views():
    def block(m, x):
        hidden = m.a(x) * 2
        return hidden[:2], hidden.t(), x[1:]

    results = []
    for model in both(Pair(lambda m, x: checkpoint(block, m, x, use_reentrant=False))):
        x = torch.ones(4, WIDTH, requires_grad=True)
        rows, columns, rest = model(x)
        (rows.square().sum() + columns[0].sum() + rest.sum()).backward()
        assert (rows.data_ptr(), rest.data_ptr()) == (columns.data_ptr(), x[1].data_ptr())
        results.append((x.grad, model.a.weight.grad))
    torch.testing.assert_close(*results)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        hidden = self.layer(x)
        self.mean.data = 0.5 * self.mean + hidden.detach().mean(0)
        return hidden


@pytest.mark.filterwarnings("ignore:regraft leaves a function uncompiled")
def test_forward_may_give_a_buffer_other_data():
    compiled, plain = both(Running())
    for model in (compiled, plain, compiled, plain):
        model(torch.ones(4, WIDTH)).sum().backward()
    torch.testing.assert_close(compiled.mean, plain.mean)
    assert "gives a buffer or an input other data" in regraft.report(compiled).uncompiled[0]


def test_a_graph_may_leave_autograd_off():
    def function(m, x):
        hidden = m.a(x)
        torch.set_grad_enabled(False)
        return hidden

    for model in both(Pair(function)):
        with torch.enable_grad():
            assert model(torch.ones(4, WIDTH)).requires_grad
            assert not torch.is_grad_enabled()


def train_with_a_split_backward():
    model = like_one_process(
        lambda: Pair(lambda m, x: m.b(m.a(x).tanh())),
        lambda m, r: steps(m, r, squared),
        (SPLIT_BACKWARD, "zero3", "schedule"),
    )
    first, weights = regraft.report(model).graphs[0].split('control.section("weights")')
    assert first.partition("backward:")[2].count("aten.mm") == 1
    assert weights.count("aten.mm") == 2


def test_a_rule_can_put_the_weights_gradients_into_a_section_of_their_own():
    on_ranks(2, train_with_a_split_backward)


def transposed_under_a_view(m, x):
    hidden = m.a(x)
    view = hidden[:]
    hidden.t_()
    return view * x


def transposed_view(m, x):
    return m.a(x)[:].t_().unsqueeze_(0) * x


@pytest.mark.filterwarnings("ignore:regraft leaves a function uncompiled")
@pytest.mark.parametrize("function", [transposed_under_a_view, transposed_view])
def test_a_view_keeps_its_geometry_when_its_base_gets_another(function):
    compiled, plain = both(Pair(function))
    x = torch.randn(WIDTH, WIDTH)
    for model in (compiled, plain):
        model(x).sum().backward()
    torch.testing.assert_close(compiled.a.weight.grad, plain.a.weight.grad)
    assert bool(regraft.report(compiled).uncompiled) == (function is transposed_under_a_view)


class Halving(Running):
    def forward(self, x, cache):
        cache.mul_(0.5)
        return self.layer(x) * (self.mean + 1) + x


def halve_what_comes_to_be_an_alias():
    compiled, plain = both(Halving())
    results = []
    for model in (compiled, plain):
        model.mean.fill_(4)
        x, found = torch.ones(2, WIDTH), []
        for cache in (torch.ones(WIDTH), model.mean[:], x[0], torch.ones(WIDTH)):
            found.append(model(x, cache))
            found[-1].sum().backward()
        results.append([*found, x, model.mean, model.layer.bias.grad.tolist()])
    torch.testing.assert_close(*results)
    assert "another aliases" in regraft.report(compiled).uncompiled[0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_written_input_may_alias_another_in_a_later_call(ranks):
    on_ranks(ranks, halve_what_comes_to_be_an_alias)


def test_interleaved_inputs_are_no_aliases():
    model, rows = both(Halving())[0], torch.ones(2, WIDTH, 2)
    model(torch.ones(2, WIDTH, 2)[..., 0], torch.ones(2, WIDTH, 2)[..., 1])
    model(rows[..., 0], rows[..., 1])
    assert not regraft.report(model).uncompiled


def test_a_differentiable_input_that_comes_to_be_an_alias_is_an_error():
    model, leaf = both(Halving())[0], torch.ones(2, WIDTH, requires_grad=True)
    model(leaf * 1, leaf * 1)
    with pytest.raises(regraft.Error, match="two inputs share memory"):
        model((x := leaf * 1).clone().set_(x.untyped_storage(), 0, x.shape), x)
