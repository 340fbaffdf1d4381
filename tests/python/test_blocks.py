"""A block that repeats is traced once, unless that could change a result."""

import pytest
import torch
from torch import nn
from torch._guards import TracingContext
from torch.utils.checkpoint import checkpoint

import regraft
from models import WIDTH, Block, in_order, squared, stack
from ranks import like_one_process, on_ranks, steps
from regraft._tracing import scoped_variables

traces = []


@torch.compiler.assume_constant_result
def note_trace():
    traces.append(TracingContext.try_get() is not None)


class Noting(Block):
    def forward(self, x):
        note_trace()
        return super().forward(x)


def trains_alike(build, between=lambda model: None):
    def loop(model, ranks):
        torch.manual_seed(0)
        steps(model, ranks, squared, count=2)
        between(model)
        steps(model, ranks, squared, count=1)
        return dict(model.named_buffers()), torch.rand(1)

    return like_one_process(build, loop)


def stamped():
    model = trains_alike(lambda: stack(lambda m, x: in_order(m, m.a(x)), 4, Noting))
    (graph,) = regraft.report(model).graphs
    assert traces.count(True) == 1, traces
    assert all(f'module="blocks.{i}.outer"' in graph for i in range(4))
    assert graph.count("= aten.tanh(") == 4 * 7


def test_a_block_is_traced_once_and_stamped_into_the_step():
    on_ranks(2, stamped)


class CompileableContextVar:
    value = None

    def get(self):
        return self.value

    def set(self, value):
        before, self.value = self.value, value
        return before

    def reset(self, token):
        self.value = token


FACTOR = CompileableContextVar()


class Scoping(Noting):
    def __init__(self):
        super().__init__()
        self.functions = {"same": nn.Identity()}

    def forward(self, x):
        return checkpoint(self.scoped, x, use_reentrant=False)

    def scoped(self, x):
        token = FACTOR.set(0.5)
        try:
            return self.functions["same"](Noting.forward(self, x)) * FACTOR.get()
        finally:
            FACTOR.reset(token)


def scoped():
    scoped_variables._PACKAGE = __name__
    model = trains_alike(lambda: stack(lambda m, x: in_order(m, m.a(x)), 4, Scoping))
    assert (regraft.report(model).uncompiled, traces.count(True)) == ([], 1)


def test_a_variable_that_a_block_sets_and_resets_is_no_change():
    on_ranks(2, scoped)


def set_weight(model):
    model.blocks[2].inner.weight = nn.Parameter(torch.eye(WIDTH))


def tie(model):
    model.blocks[2].inner.weight = model.blocks[0].outer.weight


def swap(model):
    model.blocks[1], model.blocks[2] = model.blocks[2], model.blocks[1]


CHANGES = {
    "a number": lambda m: setattr(m.blocks[2], "scale", 0.5),
    "the first's number": lambda m: setattr(m.blocks[0], "scale", 0.5),
    "a buffer": lambda m: setattr(m.blocks[1], "shift", torch.ones(WIDTH)),
    "a hook": lambda m: m.blocks[1].inner.register_forward_hook(lambda _, x, y: -y),
    "a forward": lambda m: setattr(m.blocks[2].outer, "forward", torch.sin),
    "a module": lambda m: setattr(m.blocks[2], "outer", nn.Identity()),
    "frozen": lambda m: m.blocks[1].requires_grad_(False),
    "a weight": set_weight,
    "a tie": tie,
    "the order": swap,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_block_that_comes_to_differ(name):
    trains_alike(stack, CHANGES[name])


class Counting(Block):
    def forward(self, x):
        self.shift.add_(0.1)
        return super().forward(x)


class Dropping(Block):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.3)


class Checkpointed(Dropping):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Remembering(Block):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class Splitting(Block):
    def forward(self, x):
        return super().forward(x).T, x.sum()


def changed_between(model, x):
    for i, block in enumerate(model.blocks):
        block.scale = 1 / (i + 1)
        x = block(x)
    return x


def first_without_gradients(model, x):
    with torch.no_grad():
        x = model.blocks[1](x)
    return in_order(model, x)


def by_first_results(model, x):
    for block in model.blocks:
        x = block(x)[0].T
    return x


UNUSUAL = {
    "it writes a buffer": lambda: stack(block=Counting),
    "it draws": lambda: stack(block=Dropping),
    "it is checkpointed": lambda: stack(block=Checkpointed),
    "it keeps a result": lambda: stack(
        lambda m, x: in_order(m, x) + m.blocks[1].last, block=Remembering
    ),
    "it gives a view and a result that is not used": lambda: stack(by_first_results, 3, Splitting),
    "it is changed between calls": lambda: stack(changed_between),
    "it is called twice": lambda: stack(lambda m, x: in_order(m, in_order(m, x))),
    "it is called without gradients": lambda: stack(first_without_gradients),
    "its weight is used outside": lambda: stack(
        lambda m, x: in_order(m, x) @ m.blocks[1].inner.weight
    ),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_block(name):
    assert not regraft.report(trains_alike(UNUSUAL[name])).uncompiled
