"""How optimizers wrap their step and choose their kernels."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types as optimizer_types


def allow_foreach(kind: Any) -> None:
    """Optimizers and clipping choose their faster functions for these tensors, as for DTensors."""
    torch.utils._foreach_utils._foreach_supported_types.append(kind)
    optimizer_types.append(kind)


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
