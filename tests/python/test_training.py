"""Sharded training on several ranks gives one process's weights."""

import gc
import subprocess
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial
from torch.utils.checkpoint import checkpoint

import models
import regraft
from conftest import slow
from models import WIDTH, Pair, next_token, squared
from ranks import SHARD_ALL, on_ranks, train_like_one_process, whole


def train_language_model(name):
    model = train_like_one_process(getattr(models, name), next_token, ["zero3", "simplify"])
    assert regraft.report(model).uncompiled == []
    assert regraft.report(model).fired["scatter_gradient"] >= len(list(model.parameters()))
    held = torch.tensor(sum(parameter.to_local().numel() for parameter in model.parameters()))
    dist.all_reduce(held)
    assert held == sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("name", "world"), [("llama", 3), slow("gpt2", 2)])
def test_language_model(name, world):
    on_ranks(world, train_language_model, name)


@torch.compiler.disable
def uncompiled(layer, x):
    return layer(x) + x @ layer.weight


def across_a_break(m, x):
    view = m.a.weight.t()
    x = m.a(x)
    torch._dynamo.graph_break()
    return m.a(x) @ view


def guarded(m, x):
    with torch.cuda.device(-1):
        return m.b(m.a(x))


class Experts(nn.Module):
    """Ranks run this loop a different number of times."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        for expert in [0, *(x[0, :2] > 0).nonzero().flatten().tolist()]:
            x = x @ self.weights[expert]
        return x


def parameter_as_a_buffer():
    model = Pair(lambda m, x: m.a(x) * m.scale)
    model.register_buffer("scale", nn.Parameter(torch.ones(WIDTH), requires_grad=False))
    return model


def odd_parameters():
    shapes = {"scalar": (), "single": (1,), "empty": (0, 3), "unused": (4,)}
    members = {name: nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()}
    model = Pair(lambda m, x: m.b(m.a(x)) * m.scalar + m.single + m.empty.sum(), **members)
    model.b.requires_grad_(False)
    return model


SITUATIONS = {
    "uncompiled": lambda: Pair(lambda m, x: m.a(uncompiled(m.b, m.a(x)))),
    "graph_break": lambda: Pair(across_a_break),
    "device_guard": lambda: Pair(guarded),
    "data_dependent_loop": lambda: Pair(lambda m, x: m.experts(m.a(x)), experts=Experts()),
    "odd_parameters": odd_parameters,
    "parameter_as_a_buffer": parameter_as_a_buffer,
    "checkpoint": lambda: Pair(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False)),
    "returned_weight": lambda: Pair(lambda m, x: (m.a(x), m.b.weight.t()[1:], m.a.bias)),
    "parameters_method": lambda: Pair(lambda m, x: m.a(x) + sum(p.sum() for p in m.b.parameters())),
    "attention_layer": lambda: nn.TransformerEncoderLayer(WIDTH, 1, 7, dropout=0),
}


def train_situation(name):
    model = train_like_one_process(SITUATIONS[name], squared)
    assert any("comm.reduce_scatter" in graph for graph in regraft.report(model).graphs)
    breaks = name in ("uncompiled", "graph_break", "data_dependent_loop")
    assert {"the graph breaks" in note for note in regraft.report(model).uncompiled} == (
        {True} if breaks else set()
    )


@pytest.mark.parametrize("name", SITUATIONS)
def test_situation(name):
    on_ranks(3, train_situation, name)


def train_replicated():
    for rules in (["ddp"], ["simplify"], ["zero3"]):  # the weights are under zero3's default size
        model = train_like_one_process(Pair, lambda m, g: squared(m, g) + squared(m, g), rules, {})
        assert all(parameter.placements[0].is_replicate() for parameter in model.parameters())
        assert regraft.report(model).graphs[0].count("comm.all_reduce") == 4


def test_replicated_parameters_are_averaged_under_any_rules():
    on_ranks(2, train_replicated)


def inspect_saved_tensors():
    model = regraft.compile(models.llama(), options=SHARD_ALL)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.to_local().normal_()  # so that no two weights are equal
    weights = [whole(parameter).detach().flatten() for parameter in model.parameters()]
    shards = {parameter.to_local().untyped_storage().data_ptr() for parameter in model.parameters()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = next_token(model, torch.Generator().manual_seed(0))
    loss.backward()

    # Looking at whole storages finds a view of a weight as surely as the weight.
    storages = [t.untyped_storage() for t in saved if t.dtype == torch.float32]
    assert shards <= {storage.data_ptr() for storage in storages}
    for storage in storages:
        content = torch.empty(0).set_(storage)
        assert not any(torch.equal(content[: len(weight)], weight) for weight in weights)


def test_no_gathered_weight_and_no_view_of_one_is_saved_for_backward():
    on_ranks(2, inspect_saved_tensors)


def compare_with_the_command_line():
    model, ids = models.llama(), torch.ones(2, 6, dtype=torch.int64)
    captured = regraft.capture(model, input_ids=ids, labels=ids)
    regraft.compile(model, rules=["zero3", "simplify"], options={"min_shard_bytes": "1KiB"})
    model(input_ids=ids, labels=ids).loss.backward()
    command = "regraft rewrite - -r zero3 -r simplify -D world=2 -D min_shard_bytes=1KiB"
    rewritten = subprocess.check_output(command.split(), input=captured, text=True)
    assert "comm.all_gather" in rewritten
    assert "comm.all_reduce" in rewritten
    assert regraft.report(model).graphs == [rewritten]


@pytest.mark.slow
def test_the_command_line_gives_the_graph_that_trains():
    on_ranks(2, compare_with_the_command_line)


def train_with_edited_rules(path):
    model = train_like_one_process(Pair, squared, [path])
    sharded = [name for name, p in model.named_parameters() if p.placements[0].is_shard()]
    assert sharded == ["b.weight", "b.bias"]


def test_an_edited_copy_of_zero3_changes_the_diff_and_the_placements(command, root, tmp_path):
    original = (root / "rules/zero3.rules").read_text()
    edited = original.replace("where rank(p) > 0", 'where matches(name(p), "b.*") and rank(p) > 0')
    (tmp_path / "mine.rules").write_text(edited)
    graph = regraft.capture(Pair(), torch.ones(4, WIDTH))
    for rules, gathers_a in (("zero3", True), ("mine.rules", False)):
        arguments = ("-r", rules, "-Dworld=2", "-Dmin_shard_bytes=0", "--diff")
        diff = command("rewrite", "-", *arguments, input=graph).stdout
        assert "comm.all_gather(%b_weight" in diff
        assert ("comm.all_gather(%a_weight" in diff) == gathers_a
    on_ranks(2, train_with_edited_rules, tmp_path / "mine.rules")


def train_with_hooks():
    model, seen = Pair(), []
    model.a.weight.register_hook(torch.zeros_like)
    model.b.weight.register_post_accumulate_grad_hook(seen.append)
    squared(regraft.compile(model, options=SHARD_ALL), None).backward()
    assert not whole(model.a.weight.grad).any()
    assert [id(parameter) for parameter in seen] == [id(model.b.weight)]

    # The manual's way to use a weight outside forward.
    model.zero_grad()
    weight = model.b.weight.full_tensor(grad_placements=[Partial("avg")])
    (weight.sum() * dist.get_rank()).backward()
    assert whole(model.b.weight.grad).unique().tolist() == [0.5]


def test_gradient_hooks_are_kept_and_weights_can_be_used_outside_forward():
    on_ranks(2, train_with_hooks)


def use_between_steps():
    model = Pair()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    assert regraft.compile(model, options=SHARD_ALL) is model
    assert type(model.a).__name__ == "Linear"
    assert isinstance(model.a, nn.Linear)
    if dist.get_rank() == 0:
        assert list(model.state_dict()) == list(before)  # it would hang if it communicated
    squared(model, None).backward()

    model.b.weight.data.zero_()
    model.b.bias.data.fill_(2)
    with torch.no_grad():
        assert model(torch.ones(1, WIDTH)).tolist() == [[2] * WIDTH]
        assert model.b(torch.ones(1, WIDTH)).tolist() == [[2] * WIDTH]

    watched = [weakref.ref(model), *map(weakref.ref, model.parameters())]
    del model
    gc.collect()
    assert [reference() for reference in watched] == [None] * 5


def test_the_model_stays_usable_between_steps_and_is_freed():
    on_ranks(2, use_between_steps)
