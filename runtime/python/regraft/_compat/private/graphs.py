"""What Dynamo writes into a graph, and tracing and compiling such a graph."""

import re
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.fx.traceback import preserve_node_meta

from regraft._compat.private.fake_tensors import fake_mode

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
without_autocast = torch._C._DisableAutocast
GUARDS: dict[object, object] = {
    torch.cuda._exchange_device: torch.cuda._maybe_exchange_device,
    torch._C._accelerator_exchangeDevice: torch._C._accelerator_maybeExchangeDevice,
}
"""The calls that enter a device guard, each with the one that restores the device."""


def switches_mode(target: object) -> bool:
    """Whether the call changes what later calls do, through autograd or autocast."""
    return target in (torch._C._set_grad_enabled, torch.amp.autocast_mode._enter_autocast)


def reorders_guards() -> bool:
    """Whether Dynamo may have moved a guard's restore away from the end of its region."""
    return bool(getattr(torch._dynamo.config, "canonicalize_output_graph_node_order", False))


def calls_custom_function(graph: GraphModule) -> bool:
    """Whether Dynamo has traced an autograd Function into it, which then has one derivative."""
    return any(
        getattr(node.target, "__name__", "") == "autograd_function_apply"
        for node in graph.graph.nodes
    )


def checkpoint_policy(body: GraphModule) -> object:
    """The `context_fn` of the checkpoint whose body this is, if it has one."""
    return body.meta.get("_checkpoint_context_fn")


def module_ids(node: Node) -> list[int]:
    """The ids of the modules that were being called, outermost first."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    keys = [key.partition("@")[0] for key in stack]
    return [int(key) for key in keys if key.isdigit()]


def module_path(node: Node) -> str:
    """Of the innermost module that was being called, as `torch.export` or Dynamo records it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = [*stack.values()][-1][0] if stack else ""
    path = re.sub(r"^[LG]\['\w+'\]", "", path).replace("._modules[", "[")
    return re.sub(r"\['?([^]']+)'?\]", r".\1", path).lstrip(".")


def graph_being_traced() -> Graph | None:
    mode = get_proxy_mode()
    return None if mode is None else mode.tracer.graph


def trace_before_autograd(graph: GraphModule, examples: Sequence[object]) -> GraphModule:
    """The graph in ATen operators, with the composite ones such as `linear` still whole. It runs
    on new fake tensors like the examples, which it may write."""
    mode = fake_mode()
    with mode, preserve_node_meta(), torch.no_grad():
        inputs = [
            torch.empty_strided(e.shape, e.stride(), dtype=e.dtype, device=e.device)
            if isinstance(e, torch.Tensor)
            else e
            for e in examples
        ]
        return make_fx(Interpreter(graph).run, pre_dispatch=True)(*inputs)


def propagate_fakes(graph: GraphModule, inputs: Sequence[object]) -> None:
    """Gives each node its `val`."""
    mode = fake_mode(inputs)
    with mock.patch.object(mode, "allow_non_fake_inputs", True):
        FakeTensorProp(graph, mode).propagate_dont_convert_inputs(*inputs)


def compile_with_inductor(graph: GraphModule, inputs: Sequence[object]) -> Any:
    """As Dynamo's backend. It draws PyTorch's own numbers."""
    inductor: Any = torch._dynamo.lookup_backend("inductor")
    return inductor(graph, inputs, config_patches={"fallback_random": True})


def is_boxed(function: object) -> bool:
    return bool(getattr(function, "_boxed_call", False))
