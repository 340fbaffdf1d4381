"""The tables and methods of modules, transformers' among them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

FULLY_SHARD_MODULE = "torch.distributed.fsdp._fully_shard._fully_shard"
CALL_METHOD = "_call_impl"
"""What `Module.__call__` calls. It runs the hooks and `forward`."""
APPLY_METHOD = "_apply"
"""What `to`, `half` and the like call, with a function that converts one tensor."""
GOES_ON_METHOD = "_has_unfinished_sequences"
"""What transformers' `generate` asks before each token."""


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


def build_from_config(architecture: Any, config: Any, dtype: torch.dtype) -> Any:
    """A transformers model of this very class, with fresh weights."""
    return architecture._from_config(config, dtype=dtype)


def weight_initialiser(module: nn.Module) -> Callable[[nn.Module], None] | None:
    """What a transformers model initialises each of its modules with."""
    return (
        getattr(module, "_init_weights", None) if hasattr(type(module), "_init_weights") else None
    )
