"""Fills a model from a folder of safetensors files. Each rank reads only its own rows."""

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regraft._checkpoint.fit import Fit, fit
from regraft._checkpoint.initialise import initial_values
from regraft._checkpoint.stored import Folder
from regraft._compat import private
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.placement import local_part, own_index, part_to_keep
from regraft._model.distribute import from_first_rank
from regraft._model.sharded import ShardedTensor, rebind
from regraft._model.state import checker_of, mesh_of, state_of
from regraft._support.errors import Error


def load(model: nn.Module, folder: str | os.PathLike[str], ignore: Sequence[str] = ()) -> None:
    """Fills the model from a Hugging Face folder, or a peft model's adapters from theirs.

    All ranks call it. What is on the meta device and not in the folder is initialised. A folder
    that does not fit is refused. Its tensors whose names match a pattern of `ignore`, such as
    "model.layers.3.*", count as absent.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"regraft.load takes a torch.nn.Module, not a {type(model).__name__}")
    patterns = [ignore] if isinstance(ignore, str) else ignore
    with contextlib.ExitStack() as files:
        found = _fill_all(model, lambda: fit(model, Folder(Path(folder), patterns, files)))
    for remark in found.remarks:
        warnings.warn(f"{folder}: {remark}", stacklevel=2)


def leave_meta(model: nn.Module) -> None:
    """What the model saves becomes zeros, for a checkpoint to fill. The rest is initialised."""
    lacking = (tensor for tensor in state_of(model).values() if tensor.is_meta)
    zeros = {id(t): torch.zeros((), dtype=t.dtype, device="cpu").expand(t.shape) for t in lacking}
    _fill_all(model, lambda: Fit(zeros))


@torch.no_grad()
def _fill_all(model: nn.Module, find: Callable[[], Fit]) -> Fit:
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    checker, mesh = checker_of(tensors.values()), mesh_of(tensors.values())
    with checker.telling_of_failure():  # nothing changes until all ranks have found all
        found = find()
        lacking = [n for n, t in tensors.items() if t.is_meta and id(t) not in found.sources]
        fresh = initial_values(model, lacking)
    checker.announce(
        CollectiveFingerprint(*(f"initialising {name}" for name in lacking), "loading")
    )
    with checker.telling_of_failure():
        for name, tensor in tensors.items():
            if name in fresh and mesh is not None:
                fresh[name] = from_first_rank(fresh[name], mesh)
            source = fresh.pop(name, found.sources.get(id(tensor)))
            if source is not None:
                _fill(tensor, source, "cpu" if mesh is None else mesh.device_type)
        if found.computed:
            model.load_state_dict(found.computed, strict=False)
    checker.announce(CollectiveFingerprint("the end of loading"))
    return found


def _fill(tensor: torch.Tensor, source: Any, device: str) -> None:
    """The object stays the same, as an optimizer or another module may hold it."""
    if tensor.is_meta:
        _give_storage(tensor, device)
    if local_part(tensor).numel() > 0:
        local_part(tensor).copy_(source[own_index(tensor) or ...])


def _give_storage(tensor: torch.Tensor, device: str) -> None:
    made = torch.zeros_like(local_part(tensor), device=device)
    if isinstance(tensor, ShardedTensor):
        rebind(tensor, private.placed_like(tensor, part_to_keep(made, tensor)))
        return
    if isinstance(tensor, nn.Parameter):
        made = nn.Parameter(made, tensor.requires_grad)
        private.copy_gradient_hooks(tensor, made)
    vars(made).update(vars(tensor))
    torch.utils.swap_tensors(tensor, made)
