"""Fills a model from a folder of safetensors files. Each rank reads only its own rows."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from regraft import _private
from regraft._distribute import from_first_rank
from regraft._errors import Error
from regraft._files import read_input
from regraft._initialise import initial_values, is_adapter
from regraft._placement import local_part, own_index, part_to_keep
from regraft._roll_call import Intent
from regraft._sharded import ShardedTensor, rebind
from regraft._state import ADAPTER_WEIGHTS, INDEX, WEIGHTS, adapters_of, roll_call_of, state_of

_PEFT_PARTS = re.compile(
    r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.\w+)\."
)
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


def load(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Fills the model from a Hugging Face folder, or a peft model's adapter from an adapter's.

    All ranks call it. What is on the meta device and not in the folder is initialised.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"regraft.load takes a torch.nn.Module, not a {type(model).__name__}")
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    roll = roll_call_of(tensors.values())
    with contextlib.ExitStack() as files, torch.no_grad():
        with roll.telling_of_failure():  # nothing changes until all ranks have found all
            sources = _find_sources(model, Path(folder), files)
            for name, tensor in tensors.items():
                _check_shape(folder, name, tensor, sources.get(id(tensor)))
            lacking = [n for n, t in tensors.items() if t.is_meta and id(t) not in sources]
            fresh = initial_values(model, lacking)
        roll.announce(Intent(*(f"initialising {name}" for name in lacking), "loading"))
        first = next((t for t in tensors.values() if isinstance(t, DTensor)), None)
        with roll.telling_of_failure():
            for name, tensor in tensors.items():
                if name in fresh and first is not None:
                    fresh[name] = from_first_rank(fresh[name], first.device_mesh)
                source = fresh.pop(name, sources.get(id(tensor)))
                if source is not None:
                    _fill(tensor, source, "cpu" if first is None else first.device_mesh.device_type)
    roll.announce(Intent("the end of loading"))


def _find_sources(model: Any, folder: Path, files: contextlib.ExitStack) -> dict[int, Any]:
    """By the id of the model's tensor, something that its rows can be read from."""
    if (adapters := adapters_of(model)) and (folder / ADAPTER_WEIGHTS).exists():
        stored = _open([folder / ADAPTER_WEIGHTS], files)
        wanted = adapters[model.active_adapter]
        if absent := [name for name in wanted if name not in stored]:
            raise Error(f"{folder}: error: the adapter there has no {absent[0]}")
        if any(parameter.is_meta for parameter in model.parameters()):
            raise Error(f"{folder}: error: this is an adapter, so load the base model first")
        own = set(map(id, state_of(model).values()))
        if computed := [name for name, tensor in wanted.items() if id(tensor) not in own]:
            raise Error(
                f"{folder}: error: peft computes {computed[0]} as it saves, so load this adapter "
                "with peft, before regraft.compile"
            )
        return {id(tensor): stored[name] for name, tensor in wanted.items()}
    stored, state = _open(_weight_files(folder), files), state_of(model)
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    sources: dict[int, Any] = {}
    for name, tensor in state.items():
        if key := next((key for key in _spellings(name, prefix) if key in stored), None):
            sources.setdefault(id(tensor), stored[key])
    absent = [n for n, p in model.named_parameters() if id(p) not in sources and not is_adapter(n)]
    # A new head is usual. A missing layer means another model, or another layout of its weights.
    if not sources or any(re.search(r"\.\d+\.", name) for name in absent):
        raise Error(f"{folder}: error: the weights there are not this model's: {_some(absent)}")
    if absent:
        warnings.warn(f"{folder}: {_some(absent)}, and will be as in a new model", stacklevel=3)
    return sources


def _some(absent: Sequence[str]) -> str:
    return (
        ", ".join(absent[:4])
        + f" and {len(absent) - 4} more" * (len(absent) > 4)
        + " cannot be found"
    )


def _spellings(name: str, prefix: str) -> Iterator[str]:
    """A checkpoint may be of the base model alone, or of the model before peft wrapped it."""
    yield name
    plain = _PEFT_PARTS.sub("", name)
    for spelt in (plain, *(plain.replace(new, old) for new, old in _OLD_NAMES.items())):
        yield from (spelt, spelt.removeprefix(prefix), prefix + spelt)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise Error(f"{folder}: error: this is no folder with {WEIGHTS} or {INDEX}")
    try:
        names = json.loads(read_input(str(folder / INDEX))[1])["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"{folder / INDEX}: error: this is no index of weights: {error!r}") from error


def _open(paths: Sequence[Path], files: contextlib.ExitStack) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for path in paths:
        try:
            file = files.enter_context(safetensors.safe_open(path, "pt"))
        except (OSError, safetensors.SafetensorError) as error:
            raise Error(f"{path}: error: cannot read the weights: {error}") from error
        stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (no dict)
    return stored


def _check_shape(folder: object, name: str, tensor: torch.Tensor, source: Any) -> None:
    if source is not None and source.get_shape() != list(tensor.shape):
        shapes = f"{source.get_shape()} there, but {list(tensor.shape)} in the model"
        raise Error(f"{folder}: error: {name} has the shape {shapes}")


def _fill(tensor: torch.Tensor, source: Any, device: str) -> None:
    """The object stays the same, as an optimizer or another module may hold it."""
    if tensor.is_meta:
        _give_storage(tensor, device)
    if local_part(tensor).numel() > 0:
        local_part(tensor).copy_(source[own_index(tensor) or ...])


def _give_storage(tensor: torch.Tensor, device: str) -> None:
    made = torch.zeros_like(local_part(tensor), device=device)
    if isinstance(tensor, ShardedTensor):
        rebind(tensor, _private.placed_like(tensor, part_to_keep(made, tensor)))
        return
    if isinstance(tensor, nn.Parameter):
        made = nn.Parameter(made, tensor.requires_grad)
        _private.copy_gradient_hooks(tensor, made)
    vars(made).update(vars(tensor))
    torch.utils.swap_tensors(tensor, made)
