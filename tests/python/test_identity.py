"""A compiled model stays itself."""

import functools
import gc
import inspect
import types
import weakref

import pytest
import torch
from torch import nn

import models
import regraft
from models import WIDTH, Pair, next_token, squared
from ranks import SHARD_ALL, on_ranks

X = torch.ones(2, WIDTH)


def test_is_compiled_looks_at_the_object():
    model = Pair()
    assert not regraft.is_compiled(model)
    assert regraft.is_compiled(regraft.compile(model))
    assert not any(map(regraft.is_compiled, (model.a, Pair(), None)))
    assert list(inspect.signature(model.forward).parameters) == ["x"]


@pytest.mark.parametrize("place", ["", "a", "bend"])
@pytest.mark.parametrize("backward", [False, True])
def test_hooks_fire_once_also_those_added_later(place, backward):
    model = regraft.compile(Pair(lambda m, x: m.b(m.bend(m.a(x))), bend=nn.Tanh()))
    plain, module = model(X), model.get_submodule(place)
    calls = []
    hooks = [
        module.register_forward_pre_hook(lambda *_: calls.append("before")),
        module.register_forward_hook(lambda _, __, y: calls.append("after") or 0 * y),
    ]
    if backward:
        hooks.append(module.register_full_backward_hook(lambda *_: calls.append("backward")))
    (hooked := model(X.clone().requires_grad_(backward))).sum().backward()
    assert calls == ["before", "after", "backward"][: len(hooks)]
    assert not hooked.equal(plain)
    for hook in hooks:
        hook.remove()
    assert model(X).equal(plain)
    assert len(calls) == len(hooks)


def sine(module, x):
    return nn.functional.linear(x, module.weight).sin()


def decorated(module):
    inner = module.forward
    return functools.wraps(inner)(lambda x: (inner(x) - module.bias).sin())


def weak(module):
    owner = weakref.ref(module)
    return lambda x: sine(owner(), x)


class WeakMethod:
    def __init__(self, module):
        self.method = weakref.WeakMethod(types.MethodType(sine, module))

    def __call__(self, x):
        return self.method()(x)


PATCHES = {
    "weak method": WeakMethod,
    "method": lambda module: types.MethodType(sine, module),
    "partial": lambda module: functools.partial(sine, module),
    "decorator": decorated,
    "weak": weak,
    "proxy": lambda module: types.MethodType(sine, weakref.proxy(module)),
}


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_patched_forward_is_compiled(patch, when, nested):
    layer = nn.Linear(WIDTH, WIDTH)
    model, expected = nn.Sequential(layer) if nested else layer, sine(layer, X)
    if when == "after":
        regraft.compile(model, options=SHARD_ALL)(X)
    layer.forward = PATCHES[patch](layer)
    if when == "before":
        regraft.compile(model, options=SHARD_ALL)
    torch.testing.assert_close(model(X), expected)
    assert "aten.sin" in regraft.report(model).graphs[-1]
    if patch != "weak method":  # which breaks the graph
        assert "comm.all_gather" in regraft.report(model).graphs[-1]


def broken(m, x):
    x = m.a(x)
    torch._dynamo.graph_break()
    return m.b(x)


def freed_at_once():
    gc.disable()
    for build, loss in ((models.gpt2, next_token), (lambda: Pair(broken), squared)):
        model = regraft.compile(build(), ["zero3", "schedule"], options=SHARD_ALL)
        for _ in range(3):
            loss(model, torch.Generator()).backward()
        held = [model, *model.parameters(), *(p.grad for p in model.parameters())]
        held += [part.to_local().untyped_storage() for part in held[1:]]
        watched = list(map(weakref.ref, held))
        rules = weakref.ref(model._regraft_entry.backend.planner.config)
        del model, held
        assert [type(reference()) for reference in watched if reference() is not None] == []
        gc.collect()
        assert rules() is None


def test_del_frees_the_model_with_no_collection():
    on_ranks(2, freed_at_once)


def generate_between_steps():
    torch.manual_seed(0)
    model, ids = models.llama(layers=1), torch.tensor([[1, 2, 3]])
    settings = {"min_new_tokens": 2, "max_new_tokens": 2, "use_cache": True}
    expected = model.generate(ids, **settings)
    regraft.compile(model, ["zero3", "schedule"], options=SHARD_ALL)
    next_token(model, torch.Generator()).backward()
    assert model.generate(ids, **settings).equal(expected)
    next_token(model, torch.Generator()).backward()


def test_generate_between_steps():
    on_ranks(2, generate_between_steps)


def test_twenty_lengths_compile_once():
    model = regraft.compile(models.llama(layers=1), ["zero3", "schedule"], options=SHARD_ALL)
    for length in range(4, 24):
        ids = torch.ones(2, length, dtype=torch.int64)
        model(input_ids=ids, labels=ids).loss.backward()
    assert len(regraft.report(model).graphs) == 1
