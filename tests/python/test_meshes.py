"""Meshes with named axes."""

import copy
import math
import re

import pytest
import torch
import torch.distributed as dist

import regraft
from conftest import slow
from models import Pair, llama, padded_tokens, squared
from ranks import SHARD_ALL, assert_same_weights, in_turn, on_ranks, steps
from regraft._config.rule_set import STANDARD_FOLDER

SPLIT_PAIR = {"column_modules": "a", "row_modules": "b"}


def mesh_of(**axes):
    return dist.init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def train(axes, rules, build, loss, options):
    mesh, batch = mesh_of(**axes), 0
    data = {axis: size for axis, size in axes.items() if axis not in ("sp", "tp", "pp")}
    for axis, size in data.items():
        batch = batch * size + mesh.get_local_rank(axis)
    torch.manual_seed(0)
    reference = copy.deepcopy(model := build())
    steps(reference, range(math.prod(data.values())), loss)
    regraft.compile(model, rules, mesh, options | (SHARD_ALL if "zero3" in rules else {}))
    steps(model, [batch], loss)
    assert_same_weights(model, reference)
    return model


def even_pair():
    model = Pair()
    model.a, model.b = torch.nn.Linear(5, 6), torch.nn.Linear(6, 5)
    return model


def uncompiled(model, generator):
    with torch.compiler.set_stance("force_eager"):
        return squared(model, generator)


def held(model):
    return [list(layer.weight.to_local().shape) for layer in (model.a, model.b)]


def axes_in_any_order():
    for axes, rows in [
        ({"dp_shard": 2, "dp_replicate": 2}, 3),
        ({"dp_replicate": 4}, 6),
        ({"ep": 2, "pp": 1, "dp_shard": 2}, 2 * (dist.get_rank() < 3)),
    ]:
        for loss in (squared, uncompiled):
            assert held(train(axes, ["zero3"], even_pair, loss, {}))[0] == [rows, 5]
    for loss in (squared, uncompiled):
        rules = ["tensor_parallel", "zero3", "schedule"]
        model = train({"tp": 2, "dp_shard": 2}, rules, even_pair, loss, SPLIT_PAIR)
        assert held(model) == [[[2, 5], [3, 3]], [[1, 5], [2, 3]]][dist.get_rank() % 2]
        model = train({"dp_replicate": 2, "tp": 2}, rules, even_pair, loss, SPLIT_PAIR)
        assert held(model) == [[3, 5], [5, 3]]


def meshes_that_do_not_fit():
    for mesh, rules, message in [
        (mesh_of(dp_shard=4), ["tensor_parallel"], "needs the axis tp"),
        (mesh_of(tp=4), ["sequence_parallel"], "with the axis sp"),
        (mesh_of(a=2, b=2), ["sequence_parallel", "tensor_parallel"], "axis sp, beside tp"),
        (mesh_of(a=2, b=2, c=1), ["zero3"], "must have one of the names"),
    ]:
        with pytest.raises(regraft.Error, match=message):
            regraft.compile(Pair(), rules, mesh)


def test_each_axis_does_what_its_name_says():
    on_ranks(4, in_turn, axes_in_any_order, meshes_that_do_not_fit)


def tokens_and_weights(axes, rules):
    model = train(axes, rules, lambda: llama(inner=24, layers=1, heads=(4, 4)), padded_tokens, {})
    for graph in regraft.report(model).graphs:
        lines = [line for line in graph.splitlines() if "comm.all_gather(" in line]
        assert sum('group="tp"' in line for line in lines) == 0
        assert sum('group="sp"' in line for line in lines) == 1, lines  # the logits
        assert graph.count("comm.all_to_all(") == 8


@pytest.mark.parametrize(
    ("axes", "rules"),
    [
        ({"sp": 2, "tp": 2}, ["sequence_parallel", "tensor_parallel"]),
        slow(
            {"tp": 2, "sp": 2},
            ["tensor_parallel", "sequence_parallel", "zero3", "schedule", "fuse"],
        ),
    ],
)
def test_sequences_and_weights_are_split_together(axes, rules):
    on_ranks(4, tokens_and_weights, axes, rules)


def test_the_command_runs_a_graph_for_named_axes(command):
    sample = STANDARD_FOLDER / "samples/models/llama.graph"
    sets = ["tensor_parallel", "sequence_parallel", "zero3"]
    done = command("verify", *sets, sample, "-Dmesh=sp:2,tp:2", "--rule", "push_join")
    assert re.search(r"^ok +push_join", done.stdout, re.MULTILINE)


@pytest.mark.parametrize("mesh", ["tp", "tp:0", "tp:2,tp:2", "dp:2", "tp:two"])
def test_a_malformed_mesh_is_one_error(mesh):
    with pytest.raises(regraft.Error, match="option 'mesh' cannot be") as caught:
        regraft.RuleSet("zero3", {"mesh": mesh})
    assert len(caught.value.diagnostics) == 1
