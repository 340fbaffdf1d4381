"""The running backward pass, gradient hooks, and `torch.func`'s transforms."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._library.autograd import Info, make_autograd_impl
from torch.autograd import forward_ad
from torch.nn.utils import stateless

_gradients = torch.library.Library("regraft", "IMPL")
outside_transforms = temporarily_clear_interpreter_stack
"""A context for work on tensors that no transform has wrapped."""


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


def copy_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Of the user's."""
    hooks = (tensor._backward_hooks or {}).values()
    own = (hook.__module__ == "regraft" for hook in hooks)
    return not all(own) or bool(tensor._post_accumulate_grad_hooks)


def add_own_hook(tensor: torch.Tensor, hook: Callable[[Any], Any]) -> None:
    hook.__module__ = "regraft"
    torch.Tensor.register_hook(tensor, hook)


def hooks_saved_tensors() -> bool:
    """Whether what autograd saves goes through hooks, as it does inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_transformed() -> bool:
    """Whether this runs under one of `torch.func`'s transforms, or in forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_functional_call() -> bool:
    """Whether `torch.func` has put other tensors in the place of a model's."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is stateless._functional_call.__code__ for frame, _ in frames)


def in_custom_function() -> bool:
    """The `forward` of an autograd Function runs with both kinds of differentiation off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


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
