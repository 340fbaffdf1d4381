"""Fake tensors, their modes and their symbolic sizes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves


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
