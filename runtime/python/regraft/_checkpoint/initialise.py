"""Gives the values that a new model would have, for tensors that are on the meta device.

A module's own initialiser runs on a stand-in that holds plain tensors. They start as values that no
initialiser gives, so one that it leaves out is noticed.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from regraft._compat import private
from regraft._model.modules import original_class
from regraft._support.errors import Error, first_line


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def initial_values(model: nn.Module, names: Sequence[str]) -> dict[str, torch.Tensor]:
    by_owner = defaultdict(list)
    for name in names:
        by_owner[
            name.partition(".lora_")[0] if is_adapter(name) else name.rpartition(".")[0]
        ].append(name)
    values = {}
    for path, own in by_owner.items():
        stand_in = _stand_in(model.get_submodule(path), adapters=is_adapter(own[0]))
        try:
            _initialise(model, path, stand_in)
        except (AttributeError, ValueError) as error:
            raise _unknown(own[0], f" ({first_line(error)})") from error
        made = dict([*stand_in.named_parameters(path), *stand_in.named_buffers(path)])
        for name in own:
            values[name] = made[name].detach()
            if _is_unset(values[name]):
                raise _unknown(name)
    return values


def _initialise(model: Any, path: str, module: Any) -> None:
    if hasattr(module, "reset_lora_parameters"):
        for adapter, config in model.peft_config.items():
            module.reset_lora_parameters(adapter, config.init_lora_weights)
        return
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    parts = path.split(".") if path else []
    ancestors = (model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1))
    if initialiser := next(filter(None, map(private.weight_initialiser, ancestors)), None):
        initialiser(module)


def _stand_in(module: nn.Module, adapters: bool = False, children: bool = False) -> nn.Module:
    """With the module's own tensors, and those of its adapters or of all its children."""
    made = object.__new__(original_class(module))
    vars(made).update(vars(module))
    nn.Module.__init__(made)
    for name, parameter in private.own_parameters(module).items():
        made.register_parameter(
            name, None if parameter is None else nn.Parameter(_unset(parameter), False)
        )
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        made.register_buffer(name, _unset(buffer))
    for name, child in module.named_children():
        if children or (adapters and name.startswith("lora_")):
            made.add_module(name, _stand_in(child, children=True))
    return made


def _unset(like: torch.Tensor) -> torch.Tensor:
    if like.dtype == torch.bool:  # it has no value to spare
        return torch.zeros(like.shape, dtype=torch.bool, device="cpu")
    exact = not like.is_floating_point() and not like.is_complex()
    mark = torch.iinfo(like.dtype).max if exact else torch.nan
    return torch.full(like.shape, mark, dtype=like.dtype, device="cpu")


def _is_unset(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and (bool(tensor.isnan().any()) or tensor.equal(_unset(tensor)))


def _unknown(name: str, cause: str = "") -> Error:
    return Error(
        f"{name} is on the meta device and not in the checkpoint, and its module does not "
        f"initialise it{cause}: give it real values before regraft.compile"
    )
