"""Device guards end to end, on a double for eight GPUs that only knows which one is current."""

import ctypes
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regraft
from models import WIDTH, Pair
from ranks import on_ranks
from regraft._compat import private

DOUBLE = Path(regraft.__file__).parents[2] / "tests/libdevices_double.so"
seen = []


def exchange_device(index):
    return ctypes.CDLL(DOUBLE).exchange_device(index)


def restore_device(index):
    return exchange_device(index)


def install_double():
    context = torch._dynamo.variables.ctx_manager.CUDADeviceVariable
    context._exchange_fn = staticmethod(exchange_device)
    context._maybe_exchange_fn = staticmethod(restore_device)
    torch.cuda._exchange_device, torch.cuda._maybe_exchange_device = exchange_device, restore_device
    private.GUARDS[exchange_device] = restore_device
    # Autograd's threads would each take a device, and no test has a tensor on one.
    torch.autograd.set_multithreading_enabled(False)
    exchange_device(7)


@torch.library.custom_op("testing::probe", mutates_args=())
def probe(x: torch.Tensor, label: str) -> torch.Tensor:
    seen.append((label, exchange_device(-1)))
    if x.isnan().any():
        raise ValueError("on purpose")
    return x.clone()


probe.register_fake(lambda x, label: torch.empty_like(x))
probe.register_autograd(lambda context, gradient: (probe(gradient, "its backward"), None))


class Guarded(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        with torch.cuda.device(3):
            return probe(x, "custom forward")

    @staticmethod
    def backward(context, gradient):
        with torch.cuda.device(4):
            return probe(gradient, "custom backward")


def nested(m, x):
    with torch.cuda.device(1):
        x = probe(m.a(x), "outer")
        with torch.cuda.device(2):
            x = probe(x, "inner")
            with torch.cuda.device(-1):
                x = probe(x, "still inner")
        x = probe(x, "outer again")
    return probe(m.b(x), "outside")


def in_bodies(m, x):
    def body(x):
        with torch.cuda.device(5):
            return m.b(probe(x, "checkpointed")).sin()

    return checkpoint(body, Guarded.apply(m.a(x)), use_reentrant=False)


def in_branches(m, x):
    def branch(x):
        with torch.cuda.device(6):
            return probe(x, "branch")

    with torch.cuda.device(1):
        y = torch.cond(x.sum() > 0, branch, lambda x: probe(x, "other"), (x,))
        y = torch.cond(x.sum() < 0, branch, lambda x: probe(x, "other"), (y,))
    return m.a(y)


def devices_of(model):
    seen.clear()
    model(torch.ones(2, WIDTH)).sum().backward()
    assert exchange_device(-1) == 7
    return seen.copy()


def run_guarded():
    install_double()
    for forward in (nested, in_bodies, in_branches):
        expected = devices_of(Pair(forward))
        assert len({device for _, device in expected}) > 1
        for reordered in (False, True):
            with torch._dynamo.config.patch(canonicalize_output_graph_node_order=reordered):
                model = regraft.compile(Pair(forward), ["zero3", "schedule"])
                assert devices_of(model) == expected
                with pytest.raises(ValueError, match="on purpose"):
                    model(torch.full((2, WIDTH), torch.nan))
            assert exchange_device(-1) == 7
            assert regraft.report(model).uncompiled == []
            assert "device.enter" in regraft.report(model).graphs[0]

    # A backend cannot tell Dynamo not to hoist a restore. Another compiler gets no guarded call.
    expected = devices_of(Pair(nested))
    for reordered, compiler in ((True, None), (False, lambda graph, _: graph)):
        backend = regraft.backend([], fw_compiler=compiler)
        torch.compiler.reset()
        with (
            torch._dynamo.config.patch(canonicalize_output_graph_node_order=reordered),
            pytest.warns(UserWarning, match="device guard") if reordered else nullcontext(),
        ):
            assert devices_of(torch.compile(Pair(nested), backend=backend)) == expected
        assert bool(regraft.report(backend).graphs) != reordered


def test_each_kernel_runs_on_its_device_and_the_caller_stays_on_its_own():
    on_ranks(1, run_guarded)


def test_an_idle_guard_is_dropped_in_a_nested_body_too():
    def body(x):
        with torch.cuda.device(-1):
            return x.sin()

    backend = regraft.backend([])
    torch.compile(lambda x: checkpoint(body, x, use_reentrant=False), backend=backend)(
        torch.ones(2)
    )
    assert regraft.report(backend).fired == {"drop_idle_guard": 1}


@pytest.mark.parametrize("restored", [(0, 1), (1,)])
def test_swapped_or_missing_restores_leave_the_function_uncompiled(restored):
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    guards = [graph.call_function(torch.cuda._exchange_device, (index,)) for index in (1, 2)]
    y = graph.call_function(torch.ops.testing.probe.default, (x, ""))
    for which in restored:
        graph.call_function(torch.cuda._maybe_exchange_device, (guards[which],))
    graph.output((y,))
    with (
        pytest.warns(UserWarning, match="device guard"),
        pytest.raises(torch._dynamo.exc.SkipFrame),
    ):
        regraft.backend([])(torch.fx.GraphModule(nn.Module(), graph), [torch.ones(2)])
