"""PyTorch's private interfaces, except those in aot.py and hollow.py, and Dynamo's in _tracing.

tests/python/test_private.py checks each one.
"""

import contextlib
import dataclasses
import datetime
import functools
import inspect
import re
import traceback
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar
from unittest import mock

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._guards import detect_fake_mode
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._library.autograd import Info, make_autograd_impl
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.fx.traceback import preserve_node_meta
from torch.nn.utils import stateless
from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types as optimizer_types
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map

F = TypeVar("F", bound=Callable[..., Any])

__all__ = [
    "CustomGraphPass",
    "FakeTensorMode",
    "RestartAnalysis",
    "SkipFrame",
    "is_traceable_wrapper_subclass",
    "statically_known_true",
    "tree_leaves",
    "tree_map",
]

Operator = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
SchemaArgument = torch._C.Argument

# Operators and their schemas.


def schema(op: Operator) -> torch._C.FunctionSchema:
    return op._schema


def fixed_length(argument: SchemaArgument) -> int | None:
    """The 2 of `int[2] stride`."""
    return getattr(argument, "N", None)


def operator_names() -> list[str]:
    return [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names()]


def is_composite(op: Operator) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def enumerator(kind: str, number: int) -> object:
    """The dtype, memory format or layout that a schema's default stands for."""
    if "ScalarType" in kind:
        return {3: torch.int32, 4: torch.int64, 6: torch.float32, 7: torch.float64}[number]
    if "MemoryFormat" in kind:
        return [torch.contiguous_format, torch.preserve_format, torch.channels_last][number]
    return {0: torch.strided}[number]


NATIVE_MODULES = tuple(f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft"))
"""The `__module__` of the functions that PyTorch has generated for operators."""


def is_operator(target: object) -> bool:
    return isinstance(target, Operator | torch._ops.OpOverloadPacket)


def is_custom_operator(target: object) -> bool:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return not target._qualified_op_name.startswith(("aten::", "prims::"))
    return isinstance(target, Operator) and target.namespace not in ("aten", "prims")


def written_parameters(op: Operator) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def written_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Those that any of the operator's overloads would write."""
    is_one = isinstance(target, Operator)
    found = []
    for op in [target] if is_one else (getattr(target, name) for name in target.overloads()):
        given = {a.name: value for a, value in zip(op._schema.arguments, args, strict=False)}
        found += [{**given, **kwargs}.get(name) for name in written_parameters(op)]
    return found


FUNCTIONALIZED = torch.ops.higher_order.auto_functionalized
"""What AOTAutograd wraps a custom operator in, if that writes an argument."""

# Modules and autograd.

FULLY_SHARD_MODULE = "torch.distributed.fsdp._fully_shard._fully_shard"
CALL_METHOD = "_call_impl"
"""What `Module.__call__` calls. It runs the hooks and `forward`."""
APPLY_METHOD = "_apply"
"""What `to`, `half` and the like call, with a function that converts one tensor."""


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's table of parameters itself, which no property hides."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """The table itself. Assigning a buffer that is a `Parameter` would register it as one."""
    return module._buffers


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """The table itself."""
    return module._forward_hooks


def all_modules(model: nn.Module) -> Iterable[nn.Module]:
    """What `modules()` gives, in a fifth of its time, as it spells no names."""
    return _add_modules(model, {})


def _add_modules(module: nn.Module, found: dict[nn.Module, None]) -> dict[nn.Module, None]:
    found[module] = None
    for child in module._modules.values():
        if child is not None and child not in found:
            _add_modules(child, found)
    return found


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """The stored objects, whatever the model's class hands out."""
    return nn.Module.named_parameters(model)


def own_persistent_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    unsaved = module._non_persistent_buffers_set
    return {k: b for k, b in module._buffers.items() if b is not None and k not in unsaved}


def copy_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def backward_pass() -> int:
    """The number of the one that is running, or -1."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_pass() != -1


def will_run(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to this autograd node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf's, which `autograd.grad` returns
        return True


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Of the user's."""
    hooks = (tensor._backward_hooks or {}).values()
    own = (hook.__module__ == "regraft" for hook in hooks)
    return not all(own) or bool(tensor._post_accumulate_grad_hooks)


def add_own_hook(tensor: torch.Tensor, hook: Callable[[Any], Any]) -> None:
    hook.__module__ = "regraft"
    torch.Tensor.register_hook(tensor, hook)


def is_transformed() -> bool:
    """Whether this runs under one of `torch.func`'s transforms, or in forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


outside_transforms = temporarily_clear_interpreter_stack
"""A context for work on tensors that no transform has wrapped."""


def in_functional_call() -> bool:
    """Whether `torch.func` has put other tensors in the place of a model's."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is stateless._functional_call.__code__ for frame, _ in frames)


as_plain_tensors = torch._C.DisableTorchFunctionSubclass
"""A context in which the `__torch_function__` of a tensor's class is passed over."""


def allow_foreach(kind: Any) -> None:
    """Optimizers and clipping choose their faster functions for these tensors, as for DTensors."""
    torch.utils._foreach_utils._foreach_supported_types.append(kind)
    optimizer_types.append(kind)


def fate_of_gradient(leaf: torch.Tensor) -> Literal["accumulated", "returned", "dropped"]:
    """In the running backward pass, which may be that of `autograd.grad` or have `inputs`."""
    if not leaf.requires_grad:
        return "dropped"
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    try:
        return "accumulated" if torch._C._will_engine_execute_node(node) else "dropped"
    except RuntimeError:
        return "returned"


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the running backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_saved_tensors() -> bool:
    """Whether what autograd saves goes through hooks, as it does inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def attention_priorities() -> list[int]:
    """The order in which attention's kernels are tried."""
    return torch._C._get_sdp_priority_order()


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return id_of(torch.func.debug_unwrap(tensor).untyped_storage())


def id_of(storage: torch.UntypedStorage) -> int:
    """The address of its C++ object."""
    return int(storage._cdata)


def are_ordinary(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether they hold their elements, and nothing traces or transforms what is done to them."""
    if torch._C._len_torch_dispatch_stack() or is_transformed() or torch._C._get_tracing_state():
        return False
    return all(
        type(tensor) in (torch.Tensor, nn.Parameter)
        and not (tensor.is_meta or torch._is_functional_tensor(tensor))
        for tensor in tensors
    )


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return storage_id(a) == storage_id(b)


_gradients, _aten = torch.library.Library("regraft", "IMPL"), torch.library.Library("aten", "IMPL")


def before_assigning_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Of `tensor.data = data`, if either has a `__torch_dispatch__`. That is not called for it."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(tensor: torch.Tensor, data: torch.Tensor) -> Any:
        check(tensor, data)
        with as_plain_tensors():
            return op.decompose(tensor, data)

    _aten.impl(op, checked, "PythonTLSSnapshot")


def register_gradients(op: Any, backward: Callable[..., Any], setup: Callable[..., Any]) -> None:
    """As `register_autograd`, under which a forward-mode derivative would silently be zero."""
    kernel = make_autograd_impl(op, Info(backward, setup))

    def checked(keys: object, *arguments: Any, **named: Any) -> Any:
        if forward_ad._current_level >= 0 and any(
            isinstance(a, torch.Tensor) and forward_ad.unpack_dual(a).tangent is not None
            for a in arguments
        ):
            raise NotImplementedError(f"{op} has no forward-mode derivative")
        return kernel(keys, *arguments, **named)

    _gradients.impl(op, checked, "Autograd", with_keyset=True)


# Optimizers.


def step_without_hooks(optimizer: Optimizer) -> Callable[[Optimizer], object]:
    step: Any = type(optimizer).step
    while getattr(step, "hooked", False):  # a subclass's step is wrapped once more
        step = step.__wrapped__
    return step  # type: ignore[no-any-return]


def replace_step(optimizer: Any, step: Callable[..., Any]) -> None:
    """Hooks fire around it, and schedulers accept it, whether they come before or after."""
    hooked, owner = Optimizer.profile_hook_step(step), weakref.ref(optimizer)

    def bound(*args: Any, **kwargs: Any) -> Any:
        own: Any = owner()
        own._opt_called = True
        return hooked(own, *args, **kwargs)

    bound._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = bound


# DTensors and process groups.


def stored_part(tensor: DTensor) -> torch.Tensor:
    """What `to_local` gives, with no part in autograd."""
    return tensor._local_tensor


def placed_like(tensor: DTensor, part: torch.Tensor) -> DTensor:
    """What `from_local` gives, in a twentieth of its time, and of the tensor's class."""
    return _placed(type(tensor), tensor._spec, part)


def placer(tensor: DTensor) -> Callable[[torch.Tensor], DTensor]:
    """`placed_like`, without keeping the tensor."""
    return functools.partial(_placed, type(tensor), tensor._spec)


def _placed(kind: Any, spec: Any, part: torch.Tensor) -> DTensor:
    if part.dtype != spec.tensor_meta.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=part.dtype))
    return kind.__new__(kind, part, spec, requires_grad=False)  # type: ignore[no-any-return]


def new_dtensor(
    kind: type,
    part: torch.Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
) -> DTensor:
    strides = torch.empty(shape, device="meta").stride() if shape else ()
    meta = TensorMeta(torch.Size(shape), strides, part.dtype)
    return _placed(kind, DTensorSpec(mesh, tuple(placements), meta), part)


def replicated_like(tensor: DTensor, value: torch.Tensor) -> DTensor:
    mesh = tensor.device_mesh
    return new_dtensor(type(tensor), value, mesh, [Replicate()] * mesh.ndim, value.shape)


def are_placed_alike(a: DTensor, b: DTensor) -> bool:
    """And have one shape."""
    x, y = a._spec, b._spec
    return x is y or (x.shape == y.shape and x.placements == y.placements and x.mesh == y.mesh)


def placing_of(tensor: DTensor) -> object:
    """It is equal for tensors of one shape, dtype and placement."""
    return tensor._spec


def take_data(tensor: DTensor, new: DTensor) -> None:
    """As `tensor.data = new`, which would leave a DTensor its old part."""
    with as_plain_tensors():
        made = placed_like(new, new._local_tensor)
        made.__class__ = type(tensor)
        if tensor.is_meta == new.is_meta:
            torch.Tensor.data.__set__(tensor, made)  # type: ignore[attr-defined]
        else:
            hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
            torch._C._swap_tensor_impl(tensor, made.requires_grad_(tensor.requires_grad))
            if tensor.requires_grad:
                tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks
    tensor._local_tensor, tensor._spec = new._local_tensor, new._spec


def timeout(group: dist.ProcessGroup, device: str) -> datetime.timedelta:
    backend: Any = group._get_backend(torch.device(device))
    return backend.options._timeout  # type: ignore[no-any-return]


def collectives_started() -> int:
    """By this rank, in the default process group."""
    return dist.distributed_c10d._get_default_group()._get_sequence_number_for_group()  # type: ignore[attr-defined, no-any-return]


def gloo_twin(group: dist.ProcessGroup, device: str) -> dist.ProcessGroup | None:
    """A Gloo group of the same ranks and timeout, if Gloo or NCCL serves this one. Unlike
    `new_group`, it involves no other rank and does not change the names of later groups."""
    cpu, name = torch.device("cpu"), f"regraft:{group.group_name}"
    original: Any = group._get_backend(torch.device(device))
    if original.name() not in ("gloo", "nccl"):
        return None
    place = (
        torch._C._distributed_c10d.PrefixStore(name, group.get_group_store()),
        group.rank(),
        group.size(),
    )
    twin = dist.ProcessGroup(*place)
    backend = dist.ProcessGroupGloo(*place, timeout(group, device))
    twin._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, backend)
    twin._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    twin._set_group_name(name)  # type: ignore[arg-type]
    torch._C._distributed_c10d._register_process_group(twin.group_name, twin)
    return twin


# Dynamo.

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
without_autocast = torch._C._DisableAutocast
GUARDS: dict[object, object] = {
    torch.cuda._exchange_device: torch.cuda._maybe_exchange_device,
    torch._C._accelerator_exchangeDevice: torch._C._accelerator_maybeExchangeDevice,
}
"""The calls that enter a device guard, each with the one that restores the device."""


def reorders_guards() -> bool:
    """Whether Dynamo may have moved a guard's restore away from the end of its region."""
    return bool(getattr(torch._dynamo.config, "canonicalize_output_graph_node_order", False))


def never_a_frame(function: F) -> F:
    """Dynamo still inlines the function and compiles what it calls, but never it on its own."""
    skip_code(function.__code__)
    return function


def never_compiled(function: F) -> F:
    """Nor is anything that it calls. Unlike `torch.compiler.disable`, this costs a call nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def forget_compilations(function: Callable[..., Any]) -> None:
    """Dynamo's guards outlive their code, in finalizers of classes that have nothing left to do."""
    frames: Any = torch._dynamo.eval_frame
    own = [entry.guard_manager for entry in frames._debug_get_cache_entry_list(function.__code__)]
    frames.reset_code(function.__code__)
    for finalizer, call in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        guards = getattr(getattr(call.func, "func", None), "__self__", None)
        is_dynamos = isinstance(guards, torch._dynamo.guards.CheckFunctionManager)
        if is_dynamos and getattr(guards, "guard_manager", None) in own:
            finalizer.detach()


def calls_custom_function(graph: GraphModule) -> bool:
    """Whether Dynamo has traced an autograd Function into it, which then has one derivative."""
    return any(
        getattr(node.target, "__name__", "") == "autograd_function_apply"
        for node in graph.graph.nodes
    )


def checkpoint_policy(body: GraphModule) -> object:
    """The `context_fn` of the checkpoint whose body this is, if it has one."""
    return body.meta.get("_checkpoint_context_fn")


def is_asked_for_example(function: object) -> bool:
    """Whether Dynamo is running its node on fake tensors, only to learn the result's type."""
    return getattr(torch._dynamo.utils.get_current_node(), "target", None) is function


def is_tracing() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def code_being_compiled() -> types.CodeType | None:
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return None if tracer is None else tracer.f_code


def frames_traced() -> int:
    return torch._dynamo.utils.counters["frames"]["total"]


def frames_given_up(since: float) -> list[tuple[traceback.FrameSummary, str]]:
    """Those that Dynamo has left uncompiled after that `time.time()`, with its reasons."""
    metrics = torch._dynamo.utils.get_compilation_metrics()
    recent = (m for m in metrics if (m.start_time_us or 0) >= since * 1e6)
    last = {(m.co_filename or "", m.co_firstlineno, m.co_name or ""): m.fail_reason for m in recent}
    return [(traceback.FrameSummary(*place), reason) for place, reason in last.items() if reason]


def graph_breaks() -> Sequence[Any]:
    """All so far. Each has a `reason` and a `user_stack`."""
    return torch._dynamo.utils.graph_break_reasons


def retry_frames_given_up() -> None:
    """Dynamo never again compiles a function that has once raised while it was traced."""
    metrics = torch._dynamo.utils.get_compilation_metrics()
    failed = {(m.co_filename, m.co_firstlineno, m.co_name) for m in metrics if m.fail_type}
    for reference in list(torch._dynamo.convert_frame.input_codes.seen):
        code: Any = reference()
        if code is not None and (code.co_filename, code.co_firstlineno, code.co_name) in failed:
            torch._dynamo.eval_frame.reset_code(code)  # type: ignore[attr-defined]


def mark_dynamic(tensor: torch.Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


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


def in_custom_function() -> bool:
    """The `forward` of an autograd Function runs with both kinds of differentiation off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


# Fake tensors and tracing.


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def has_traced_history(fake: torch.Tensor) -> bool:
    """Whether autograd has recorded a write to this input of a graph, or to what it views."""
    node = (fake if fake._base is None else fake._base).grad_fn
    return node is not None and node.name() != "torch::autograd::Error"


def fake_mode(values: Sequence[object] = ()) -> FakeTensorMode:
    """The mode of the graph that is being compiled."""
    mode = detect_fake_mode(values)
    assert mode is not None
    return mode


def fake_mode_of(values: Sequence[object]) -> FakeTensorMode:
    """That of the first fake tensor among them. A graph's traced values need not share one."""
    fakes = (value.fake_mode for value in tree_leaves(values) if isinstance(value, FakeTensor))
    return next(fakes, None) or FakeTensorMode()


def as_fake_of(mode: FakeTensorMode, value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or getattr(value, "fake_mode", None) is mode:
        return value
    with mode:
        return torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=value.device
        )


def switches_mode(target: object) -> bool:
    """Whether the call changes what later calls do, through autograd or autocast."""
    return target in (torch._C._set_grad_enabled, torch.amp.autocast_mode._enter_autocast)


def real_tensors() -> contextlib.AbstractContextManager[object]:
    """Leaves the fake mode, so that constants can be read and made."""
    return unset_fake_temporarily()


def symbolic_form(number: torch.SymInt) -> tuple[Any, Callable[[Any], bool]]:
    """The number's SymPy expression, and a test of whether an expression cannot be negative."""
    environment: Any = number.node.shape_env
    return number.node.expr, lambda part: bool(environment.bound_sympy(part).lower >= 0)


def is_known_contiguous(tensor: torch.Tensor) -> bool:
    """Unlike the tensor's own method, this adds no guard on symbolic sizes."""
    known, expected = statically_known_true, 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not known(size == 1) and not known(stride == expected):
            return False
        expected *= size
    return True


def depends_on_data(value: object) -> bool:
    """Whether it is a number, or has a size, that the sizes of the inputs do not tell."""
    is_sized = isinstance(value, torch.Tensor | torch.SymInt | torch.SymBool)
    return isinstance(value, torch.SymFloat) or (is_sized and has_free_unbacked_symbols(value))


DRAW_AND_SAVE_STATE = torch._prims.rng_prims.run_and_save_rng_state
DRAW_WITH_STATE = torch._prims.rng_prims.run_with_rng_state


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


def compile_with_inductor(graph: GraphModule, inputs: Sequence[object]) -> Any:
    """As Dynamo's backend. It draws PyTorch's own numbers."""
    inductor: Any = torch._dynamo.lookup_backend("inductor")
    return inductor(graph, inputs, config_patches={"fallback_random": True})


def is_boxed(function: object) -> bool:
    return bool(getattr(function, "_boxed_call", False))


def propagate_fakes(graph: GraphModule, inputs: Sequence[object]) -> None:
    """Gives each node its `val`."""
    mode = fake_mode(inputs)
    with mock.patch.object(mode, "allow_non_fake_inputs", True):
        FakeTensorProp(graph, mode).propagate_dont_convert_inputs(*inputs)


GOES_ON_METHOD = "_has_unfinished_sequences"
"""What transformers' `generate` asks before each token."""


def build_from_config(architecture: Any, config: Any, dtype: torch.dtype) -> Any:
    """A transformers model of this very class, with fresh weights."""
    return architecture._from_config(config, dtype=dtype)


def weight_initialiser(module: nn.Module) -> Callable[[nn.Module], None] | None:
    """What a transformers model initialises each of its modules with."""
    return (
        getattr(module, "_init_weights", None) if hasattr(type(module), "_init_weights") else None
    )
