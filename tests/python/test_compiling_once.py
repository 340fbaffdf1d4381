"""What changes from step to step causes no new compile, and each compile is told."""

import contextlib
import copy
import logging
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import regraft
from models import VOCABULARY, WIDTH, Pair, llama, squared
from ranks import assert_same, compiled, like_one_process, on_ranks, steps
from regraft._backend import compiles
from regraft._support.progress import SlowWork

SHAPES = [(1, 1), (3, 3), (1, 4), (2, 1), (WIDTH, 2)]


def causes(model):
    return [each.cause for each in regraft.report(model).compiles]


def on_shapes(function, shapes):
    """Gives the compiled model, whose results and gradients were the plain one's."""
    torch.manual_seed(0)
    plain = Pair(function)
    model = compiled(copy.deepcopy(plain))
    for shape in shapes:
        x, found = torch.randn(*shape, WIDTH), []
        for each in (model, plain):
            result = each(x)
            found.append([result, torch.autograd.grad(result.sin().sum(), each.a.weight)])
        assert_same(*found)
    return model


SERVED_BY_ONE_GRAPH = {
    "rows": lambda m, x: m.a(x).reshape(-1, WIDTH).softmax(-1),
    "transposed": lambda m, x: m.a(x).transpose(0, 1).contiguous().view(-1),
    "products": lambda m, x: m.a(x) @ x.transpose(1, 2) / x.shape[1],
    "last": lambda m, x: m.a(x)[:, -1] + m.a(x).cumsum(1).mean(1),
    "shifted": lambda m, x: nn.functional.pad(m.a(x), (0, 0, 0, 1))[:, 1:],
    "positions": lambda m, x: m.a(x) * torch.arange(x.shape[1])[None, :, None],
    "chosen rows": lambda m, x: m.a(x[x[..., 0] > -1]),
}
SPECIAL_AT_ONE = {
    "squeezed": lambda m, x: m.a(x).squeeze(),
    "asked": lambda m, x: m.a(x) * (2 if x.shape[1] == 1 else 3),
    "a flag": lambda m, x: torch.sum(m.a(x), 1, keepdim=x.shape[1] > 1),
    "all but the first": lambda m, x: m.a(x)[:, 1:].flatten(1),
    "looped": lambda m, x: sum(m.a(row) for row in x),
}


@pytest.mark.parametrize("name", [*SERVED_BY_ONE_GRAPH, *SPECIAL_AT_ONE])
def test_sizes_are_symbolic_from_one_up(name):
    for shapes in (SHAPES, SHAPES[::-1]):
        model = on_shapes((SERVED_BY_ONE_GRAPH | SPECIAL_AT_ONE)[name], shapes)
        assert not regraft.report(model).uncompiled
        assert name in SPECIAL_AT_ONE or len(causes(model)) == 1


def test_a_size_of_one_that_is_broadcast():
    on_shapes(lambda m, x: m.a(x) * torch.arange(3.0)[:, None], [(2, 1), (2, 3), (1, 1), (1, 3)])


def language_model():
    def loop(model, ranks):
        for rows, length in [(1, 2), (3, 6), (1, 1), (2, 2), (2, 9)]:
            for rank in ranks:
                ids = torch.arange(rows * (length + rank)).view(rows, -1) % VOCABULARY
                mask = torch.ones_like(ids)
                mask[1:, length // 2 + 1 :] = 0
                (model(ids, mask).logits.square().mean() / len(ranks)).backward()
        return [parameter.grad for parameter in model.parameters()]

    told = regraft.report(like_one_process(llama, loop, ["zero3", "schedule", "fuse"]))
    assert (told.uncompiled, len(told.compiles)) == ([], 1), told
    assert told.graphs[0].count("= regraft.swiglu(") == 2


def test_one_compile_serves_a_language_model_on_all_ranks():
    on_ranks(2, language_model)


def test_without_dynamic_a_size_is_symbolic_once_it_has_changed():
    model = regraft.compile(Pair(), dynamic=False)
    for rows in (2, 3, 4):
        model(torch.ones(rows, WIDTH))
    fixed, symbolic = regraft.report(model).graphs
    assert ("f32[2, 5]" in fixed, "f32[s0, 5]" in symbolic) == (True, True)


def test_a_counter_on_a_module():
    def counting(m, x):
        m.calls += 1
        return m.a(x) * m.calls

    model = like_one_process(lambda: Pair(counting, calls=0), lambda m, r: steps(m, r, squared))
    assert (model.calls, len(causes(model))) == (3, 1)


def needs_gradient(module, given, result):
    result.requires_grad_(True)


def with_a_frozen_start(function):
    (model := Pair(function)).a.requires_grad_(False)
    return model


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_that_a_trainer_adds_on_each_step(reentrant):
    def forward(m, x):
        return checkpoint(m.b, m.a(x), use_reentrant=reentrant)

    def loss(model, generator):
        handles.append(model.a.register_forward_hook(needs_gradient))
        return squared(model, generator)

    handles = []
    model = like_one_process(lambda: with_a_frozen_start(forward), lambda m, r: steps(m, r, loss))
    assert (regraft.report(model).uncompiled, len(causes(model))) == ([], 1)
    assert list(model.a._forward_hooks) == [handle.id for handle in handles[3:]]


def test_a_gradient_that_such_a_hook_makes_can_be_read():
    def loop(model, ranks):
        model.a.register_forward_hook(needs_gradient)
        result, start = model(torch.ones(2, WIDTH))
        return torch.autograd.grad(result.sum(), start)

    like_one_process(lambda: with_a_frozen_start(lambda m, x: (m.b(h := m.a(x)), h)), loop)


def test_a_hook_that_does_something_runs_as_often_as_it_was_added():
    def loss(model, generator):
        model.a.register_forward_hook(lambda module, given, result: result + 1)
        return squared(model, generator)

    like_one_process(Pair, lambda m, r: steps(m, r, loss))


@pytest.mark.parametrize("rate", [0.0, 0.5, 1.0])
def test_layer_drop(rate):
    def forward(m, x):
        return m.b(x if torch.rand([]) < m.rate else m.a(x))

    def loop(model, ranks):
        torch.manual_seed(0)
        steps(model, ranks, squared, count=4)
        return torch.rand(1)

    model = like_one_process(lambda: Pair(forward, rate=rate), loop)
    assert bool(regraft.report(model).uncompiled) == (rate == 0.5)


def test_a_branch_on_a_mask_is_a_guard():
    class Masked(Pair):
        def forward(self, x, mask):
            return self.a(x) if torch.all(mask == 1) else self.b(x * mask)

    def loop(model, ranks):
        masks = [torch.ones(WIDTH).long(), torch.arange(WIDTH) % 2] * 2
        return [model(torch.ones(2, WIDTH), mask) for mask in masks]

    model = like_one_process(Masked, loop)
    assert not regraft.report(model).uncompiled
    assert re.search(r"takes the same branch at forward:\d+", "".join(causes(model)[1:]))


def test_each_compile_has_its_time_and_its_cause(caplog):
    model = compiled(Pair(lambda m, x: m.a(x) * len(m.word), word="a"))
    with caplog.at_level(logging.INFO, "regraft"):
        for model.word in ("a", "a", "bc"):
            squared(model, None)
    first, second = regraft.report(model).compiles
    assert (first.cause, "model.word" in second.cause) == ("its first call", True)
    assert min(first.seconds, second.seconds) > 0
    assert {str(first), str(second)} <= set(caplog.messages)


def test_the_limit_of_compiles_is_told(monkeypatch):
    def loss(model, generator):
        model.word += "a"
        return squared(model, generator)

    monkeypatch.setattr(compiles, "RECOMPILE_LIMIT", 2)
    with pytest.warns(UserWarning, match=r"limit of 2 compiles.*model\.word") as warned:
        model = like_one_process(
            lambda: Pair(lambda m, x: m.a(x) / len(m.word), word=""),
            lambda m, r: steps(m, r, loss, count=5),
        )
    (note,) = regraft.report(model).uncompiled
    assert (len(causes(model)), sum(note in str(w.message) for w in warned)) == (2, 1)


def compile_slowly(folder):
    SlowWork.PATIENCE = 0.01
    with (folder / str(dist.get_rank())).open("w") as file, contextlib.redirect_stderr(file):
        model = compiled(Pair(lambda m, x: m.a(x) * len(m.word), word="a"))
        squared(model, None).backward()
        print("one rank alone", file=file)
        model.word += "b" * dist.get_rank()
        time.sleep(SlowWork.PAUSE + 0.1)
        squared(model, None).backward()


def test_one_rank_shows_the_progress_of_a_slow_compile(tmp_path):
    on_ranks(2, compile_slowly, tmp_path)
    parts = [(tmp_path / rank).read_text().split("one rank alone") for rank in "01"]
    shown = [[bool(re.search(r"regraft \[\d+ s\] compiling", p)) for p in own] for own in parts]
    assert shown in ([[True, False], [False, True]], [[False, False], [True, True]])


def test_a_quick_compile_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(SlowWork, "PATIENCE", 1000.0)
    squared(compiled(Pair()), None)
    assert capsys.readouterr() == ("", "")
