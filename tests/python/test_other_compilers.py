"""Inductor as the executor, and users' compilers behind the backend."""

import copy
import functools
import os

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

import regraft
from conftest import slow
from models import Pair, squared
from ranks import SHARD_ALL, on_ranks, train_like_one_process, whole
from regraft import _api
from test_faults import Lookup
from test_meshes import SPLIT_PAIR, even_pair
from test_saving import LEAST
from test_single_process import FEATURES, varying_batch


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.neg().neg() ** 3

    @staticmethod
    def backward(context, gradient):
        return (gradient * 3 * context.saved_tensors[0] ** 2).neg().neg().clone()


def function(x):
    return Cube.apply(x.sin()).sum()


def matches_eager(backend, **settings):
    torch.compiler.reset()
    x = torch.randn(3, requires_grad=True)
    compiled = torch.compile(function, backend=backend, **settings)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, function)))
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), function(x))


def noting(seen, name, graph, inputs):
    assert "aten.neg" not in graph.code
    assert all("val" in node.meta for node in graph.graph.nodes if node.op == "call_function")
    seen.append(name)
    return make_boxed_func(graph) if name == "bw" else graph


@pytest.mark.parametrize(
    ("given", "called"),
    [
        (["fw"], ["fw", "fw", "fw"]),
        (["bw"], ["bw"]),
        (["fw", "bw", "inference"], ["fw", "bw", "inference"]),
    ],
)
def test_each_compiler_gets_its_rewritten_graph(given, called):
    seen = []
    compilers = {
        f"{name}_compiler": staticmethod(functools.partial(noting, seen, name)) for name in given
    }
    matches_eager(regraft.backend(**compilers), dynamic=True)
    assert seen == called


def test_the_users_partitioner_decides_what_is_saved():
    seen = []

    def partition(*arguments, **options):
        seen.append("partition")
        return min_cut_rematerialization_partition(*arguments, **options)

    matches_eager(backend := regraft.backend(partition_fn=partition))
    assert seen == ["partition"]
    assert "aten.sin" in regraft.report(backend).graphs[0].partition("backward:")[2]


def test_the_backend_by_its_name_reads_its_rules_anew(tmp_path):
    matches_eager("regraft", options={"fast_math": True})
    for op in ("cos", "tan"):
        torch.compiler.reset()
        (tmp_path / "my.rules").write_text(f"rule r: aten.sin(x) => aten.{op}(x)")
        compiled = torch.compile(
            lambda x: x.sin(), backend="regraft", options={"rules": [tmp_path / "my.rules"]}
        )
        assert compiled(torch.ones(1)) == getattr(torch, op)(torch.ones(1))
    assert torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.zeros(1)) == 0


@pytest.mark.parametrize("feature", FEATURES)
def test_fx_graphs_hold(feature):
    torch.compiler.reset()
    model, backend = FEATURES[feature](), regraft.backend(fw_compiler=lambda graph, _: graph)
    for seed in range(2):
        losses = [
            varying_batch(m, torch.Generator().manual_seed(seed))
            for m in (torch.compile(model, backend=backend), model)
        ]
        torch.testing.assert_close(*(torch.autograd.grad(loss, model.a.weight) for loss in losses))
    assert regraft.report(backend).uncompiled == []


def train_on_inductor(budget):
    options = {"min_shard_bytes": 32, "memory_budget": budget}
    build = functools.partial(Pair, lambda m, x: m.b(m.a(x).tanh().exp()))
    model = train_like_one_process(
        build, squared, ["zero3", "schedule"], options, executor="inductor"
    )
    with torch.profiler.profile() as profile:
        squared(model, None).backward()
    names = [event.name for event in profile.events()]
    assert any("= comm.all_gather" in name for name in names)
    assert sum("Call CompiledFxGraph" in name for name in names) >= 2
    assert "aten::tanh" not in names


@pytest.mark.parametrize("budget", ["min", slow("auto")])
def test_inductor_runs_the_rewritten_graphs(budget):
    on_ranks(2, train_on_inductor, budget)


def accumulate_and_fail_on_inductor():
    reference = Lookup()
    model = regraft.compile(
        copy.deepcopy(reference), ["zero1"], options=SHARD_ALL, executor="inductor"
    )
    reference.load_state_dict({name: whole(p) for name, p in model.named_parameters()})
    rank, scale = dist.get_rank(), torch.tensor(2)
    with pytest.raises(ZeroDivisionError if rank else regraft.Error):
        model(torch.tensor([0]), scale * (1 - rank))
    with regraft.no_sync(model):
        model(torch.tensor([rank]), scale).backward()
    model(torch.tensor([2]), scale).backward()
    for index in (0, 1, 2, 2):
        (reference(torch.tensor([index]), scale) / 2).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


@pytest.mark.slow
def test_inductor_survives_a_failing_rank_and_accumulates():
    on_ranks(2, accumulate_and_fail_on_inductor)


def test_what_a_backend_cannot_take_is_a_clear_error():
    for backend, settings, message in [
        (regraft.backend(), {"mode": "max-autotune"}, "takes no mode"),
        ("regraft", {"mode": "max-autotune"}, "takes no mode"),
        (regraft.backend(fw_compiler=lambda *_: None), {}, "gave None, not a function"),
    ]:
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
            matches_eager(backend, **settings)


def test_inductor_repeats_the_mask_of_a_checkpoint():
    def forward(m, x):
        return checkpoint(lambda x: torch.dropout(x, 0.5, True).sin(), x, use_reentrant=False)

    model = regraft.compile(Pair(forward), executor="inductor")
    (y := model(x := torch.ones(64, requires_grad=True))).sum().backward()
    assert regraft.report(model).uncompiled == []
    assert 0 < (y == 0).sum() < 64
    assert torch.equal(y == 0, x.grad == 0)


def train_on_regions(folder):
    """Collectives, copies and waits lie between the regions, on streams that run out of step."""
    seen = []

    def interpreter(region):
        seen.extend(node.op for node in region.calls)
        return lambda inputs: region.graph(*inputs)

    _api._EXECUTORS["interpreter"] = lambda: interpreter
    os.environ["REGRAFT_STREAM_THREADS"] = "1"
    offloading = ["zero3", "schedule", "offload_activations"]
    for rules, options, sharing, mark in [
        (offloading, SHARD_ALL | LEAST | {"offload_dir": folder}, 1, "comm.offload"),
        (["tensor_parallel"], SPLIT_PAIR, 2, "comm.all_reduce"),
    ]:
        model = train_like_one_process(
            even_pair, squared, rules, options, sharing=sharing, executor="interpreter"
        )
        assert mark in regraft.report(model).graphs[0]
    assert "aten.tanh" in seen
    assert not any(op.startswith("comm.") for op in seen)


def test_the_native_executor_communicates_between_another_compilers_regions(tmp_path):
    on_ranks(2, train_on_regions, tmp_path)
