"""What regraft assumes of PyTorch's private interfaces. A failure here points at an upgrade."""

import gc
import logging
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.fx.experimental.proxy_tensor import make_fx

import regraft
import regraft._distributed.unshard  # registers an operator
from ranks import on_ranks
from regraft._compat import aot, private
from regraft._tracing import dynamo, overrides


def traced(function, *inputs, **options):
    """Dynamo's graphs for one call."""
    graphs = []
    torch.compile(function, backend=lambda g, _: graphs.append(g) or g.forward, **options)(*inputs)
    return graphs


def test_no_other_module_reaches_into_pytorch():
    reaching = re.compile(r"torch[\w.]*\._(?!_)|(?<!\")\b(?!self|regraft)\w+\._(?!_|regraft)\w+")
    not_pytorchs = {"entry._whole", "other._key", "run._replace", "sys._getframe", "os._exit"}
    not_pytorchs |= {"stock._start", "stock._saves_state"}
    not_pytorchs |= {"accelerator._models", "accelerator._optimizers"}
    not_pytorchs |= {f"_accelerator._{way}_model_state_pre_hook" for way in ("save", "load")}
    for file in Path(regraft.__file__).resolve().parent.rglob("*.py"):
        is_allowed = file.name in ("aot.py", "fakes.py", "hollow.py", "symbols.py", "rule_set.py")
        is_allowed |= file.parent.name in ("private", "_tracing")
        assert is_allowed or set(reaching.findall(file.read_text())) <= not_pytorchs, file.name


def test_schemas():
    aten = torch.ops.aten
    assert "aten.add.Tensor" in private.operator_names()
    assert private.is_composite(aten.reshape.default)
    assert not private.is_composite(aten.view.default)
    dtype = next(a for a in private.schema(aten.randperm.default).arguments if a.name == "dtype")
    assert private.enumerator(str(dtype.real_type), dtype.default_value) == torch.int64
    assert private.is_custom_operator(torch.ops.regraft.rms_norm.default)
    assert not private.is_custom_operator(aten.add.Tensor)


def test_modules_and_autograd():
    layer = nn.Linear(2, 2)
    assert private.own_parameters(layer)["weight"] is layer.weight
    setattr(layer, private.CALL_METHOD, lambda x: "called")
    assert layer(None) == "called"

    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.in_backward()))
    x.sum().backward()
    assert (seen, private.in_backward()) == ([True], False)

    y = torch.ones(2)
    assert private.version(y[:1].zero_()) == private.version(y) == 1
    assert private.shares_storage(y, y[1:])
    assert not private.shares_storage(y, y.clone())


def test_device_guards_and_module_ids_appear_in_dynamos_graph():
    layer = nn.Linear(2, 2)

    def function(x):
        with torch.cuda.device(-1):
            return layer(x)

    enter, call, restore = [
        n for n in traced(function, torch.ones(2))[0].graph.nodes if n.op == "call_function"
    ]
    assert private.GUARDS[enter.target] is restore.target
    assert private.module_ids(call) == [id(layer)]


def test_module_paths_appear_in_exported_and_compiled_graphs():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.ModuleDict({"up": nn.Linear(2, 2)})])

        def forward(self, x):
            return self.layers[0]["up"](x).sin()

    x = torch.ones(2)
    for graph in (torch.export.export(Outer(), (x,)).graph, traced(Outer(), x)[0].graph):
        calls = [node for node in graph.nodes if node.op.startswith("call")]
        assert [*map(private.module_path, calls)] == ["layers.0.up", ""]


def test_a_custom_function_differs_from_no_grad():
    class Telling(torch.autograd.Function):
        @staticmethod
        def forward(context):
            return private.in_custom_function()

    assert Telling.apply()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not private.in_custom_function()


def test_a_function_that_is_never_a_frame_is_still_inlined():
    helper = private.never_a_frame(lambda x: x.sin())
    assert traced(helper, torch.ones(2)) == []
    assert "sin" in traced(lambda x: helper(x) + 1, torch.ones(2))[0].code


def test_dynamo_settings_last_for_one_call():
    logger = logging.getLogger(__name__)

    def function(x):
        x = x + 1
        logger.info("between")
        return x + 2

    def failing(graph, inputs):
        raise regraft.Error("ours")

    call = overrides.ModelCall(nn.Module(), (), False, False, None)
    with dynamo.tracing(call):
        assert len(traced(function, torch.ones(2))) == 1
    assert len(traced(function, torch.ones(2))) == 2
    with pytest.raises(regraft.Error, match="ours"), dynamo.tracing(call):
        torch.compile(lambda x: x + 1, backend=failing)(torch.ones(2))


def test_aot_autograd_takes_our_partitioner_and_traces_symbolic_sizes():
    seen = {}

    def partition(joint, inputs, **options):
        example = joint.graph.find_nodes(op="placeholder")[-1].meta["val"]
        assert private.is_fake(example)
        assert example.fake_mode is private.fake_mode()
        with private.real_tensors():
            assert not private.is_fake(torch.ones(1))
        expression, nonnegative = private.symbolic_form(example.shape[0])
        seen["signs"] = nonnegative(expression), nonnegative(expression - 100)
        return aot.default_partition(joint, inputs, **options)

    def backend(graph, inputs):
        aot.differentiate(graph, inputs, partition)
        return graph.forward

    x = torch.ones(3, 4, requires_grad=True)
    private.mark_dynamic(x, 0)
    torch.compile(lambda x: x.sin(), backend=backend)(x)
    assert seen["signs"] == (True, False)


def test_the_end_of_backward_and_hooks_on_saved_tensors():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    (3 * x).backward()
    assert seen == [3]
    assert private.has_gradient_hooks(x)
    y, z, fates = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    (product := y * z).register_hook(lambda _: fates.append(private.fate_of_gradient(y)))
    product.backward(retain_graph=True)
    product.backward(retain_graph=True, inputs=z)
    torch.autograd.grad(product, y)
    assert fates == ["accumulated", "dropped", "returned"]
    with torch.autograd.graph.save_on_cpu():
        assert private.hooks_saved_tensors()
    assert not private.hooks_saved_tensors()


def parts_and_twins():
    spread = distribute_tensor(torch.arange(4.0), dist.init_device_mesh("cpu", (2,)), [Shard(0)])
    doubled = private.placed_like(spread, 2 * private.stored_part(spread))
    assert doubled.full_tensor().tolist() == [0, 2, 4, 6]
    twin, total = private.gloo_twin(dist.group.WORLD, "cpu"), torch.ones(1)
    twin.allreduce([total]).wait()
    assert total == 2
    assert twin.group_name != dist.group.WORLD.group_name
    assert private.timeout(twin, "cpu").total_seconds() == 120


def test_dtensors_and_process_groups():
    on_ranks(2, parts_and_twins)


def test_a_function_that_is_never_compiled_nor_what_it_calls():
    def inner(x):
        return x.sin()

    outer = private.never_compiled(lambda x: inner(x).cos())
    skipped = private.never_a_frame(lambda function, x: function(x))
    assert traced(skipped, inner, torch.ones(2))
    assert not traced(skipped, outer, torch.ones(2))


def test_transforms_and_functional_calls_are_known():
    seen = []
    module = nn.Linear(1, 1)
    module.register_forward_hook(
        lambda *_: seen.append((private.is_transformed(), private.in_functional_call()))
    )
    module(x := torch.ones(1, 1))
    torch.func.vmap(module)(x)
    torch.func.functional_call(module, {}, x)
    assert seen == [(False, False), (True, False), (False, True)]


def test_the_compiled_code_its_breaks_and_the_traced_graph_are_known():
    def function(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x

    def backend(graph, inputs):
        seen.append((private.is_tracing(), private.code_being_compiled()))
        return graph

    seen = []
    torch.compile(function, backend=backend)(torch.ones(1))
    assert seen == [(True, function.__code__)]
    assert not private.is_tracing()
    assert private.graph_breaks()[-1].user_stack[-1].name == "function"
    traced = make_fx(lambda: seen.append(private.graph_being_traced()))()
    assert seen[-1] is traced.graph


def test_forgotten_compilations_leave_no_guards_behind():
    def guards():
        gc.collect()
        return sum(type(o) is torch._dynamo.guards.CheckFunctionManager for o in gc.get_objects())

    def function(x):
        return nn.functional.linear(x, x)

    torch.compiler.reset()  # so that no other test's guards go with these
    private.forget_compilations(function)
    before = guards()
    torch.compile(function, backend="eager")(torch.ones(1))
    assert guards() == before + 1
    private.forget_compilations(function)
    assert guards() == before


def test_aot_autograd_tells_which_inputs_are_written_and_which_outputs_have_tangents():
    def backend(graph, inputs):
        found.append(aot.differentiate(graph, inputs, aot.default_partition))
        return graph.forward

    found = []
    function = torch.compile(lambda x, count: (x > 0, x.sin() + count.add_(1)), backend=backend)
    function(torch.ones(1, requires_grad=True), torch.ones(1))
    (halves,) = found
    assert (halves.epilogue.written, halves.output_count, halves.differentiable) == ((1,), 3, [2])


def test_autocast_is_marked_in_a_graph_and_can_be_suspended():
    def function(x):
        with torch.autocast("cpu"):
            return torch.ops.aten.mm(x, x)

    x = torch.ones(1, 1)
    enter, product, leave = (n.target for n in list(traced(function, x)[0].graph.nodes)[1:-1])
    assert (enter, leave) == (private.ENTER_AUTOCAST, private.EXIT_AUTOCAST)
    assert (private.is_operator(product), private.is_operator(enter)) == (True, False)


def test_generated_functions_name_their_modules():
    functions = nn.functional.linear, torch.linalg.norm, torch.special.erf, torch.fft.fft
    assert tuple(function.__module__ for function in functions) == private.NATIVE_MODULES


def test_an_optimizers_step_can_be_replaced():
    optimizer, calls = torch.optim.AdamW(nn.Linear(1, 1).parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    bare = private.step_without_hooks(optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    private.replace_step(optimizer, lambda self: calls.append(bare(self)))
    with warnings.catch_warnings(action="error"):
        optimizer.step()
        scheduler.step()
    assert calls == ["hook", None]


def test_traced_values_come_into_one_fake_mode():
    traced_values = [
        n.meta["val"] for n in make_fx(torch.t)(torch.ones(2, 3)).graph.nodes if n.users
    ]
    mode = private.fake_mode_of(traced_values)
    moved = private.as_fake_of(mode, traced_values[-1])
    assert (moved.fake_mode, moved.stride()) == (mode, (1, 3))
    assert private.storage_id(moved) == private.storage_id(moved[1:])


def test_switches_of_mode_show_in_a_graph():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return x.sin()

    nodes = make_fx(function, pre_dispatch=True)(torch.ones(1)).graph.nodes
    assert sum(private.switches_mode(node.target) for node in nodes) == 3
