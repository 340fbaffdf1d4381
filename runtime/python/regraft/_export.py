"""Writes a model's weights as a folder that transformers or peft loads."""

import contextlib
import copy
import json
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from regraft._errors import Error
from regraft._placement import is_spread, local_part
from regraft._roll_call import Intent
from regraft._state import (
    ADAPTER_WEIGHTS,
    INDEX,
    WEIGHTS,
    State,
    adapters_of,
    roll_call_of,
    state_of,
)
from regraft._whole import whole

_FILE_BYTES = 2 * 2**30
_PART = re.compile(r"model-.*\d{5}\.safetensors")


def export(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the model's weights and configuration, or a peft model's adapters alone.

    All ranks call it, and the first writes. It holds 2 GiB of weights at a time. Until it is done,
    the folder has its earlier weights.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"regraft.export takes a torch.nn.Module, not a {type(model).__name__}")
    adapters = adapters_of(model)
    with _together(state_of(model), all_come=True) as first:
        for name, state in adapters.items():
            with _Draft(Path(folder, name * (name != "default")), first) as draft:
                draft.write(ADAPTER_WEIGHTS, dict(_gathered(state, first)))
                draft.describe(_for_inference(model.peft_config[name]))  # type: ignore[index]
        if not adapters:
            with _Draft(Path(folder), first) as draft:
                _write_parts(draft, _gathered(_untied(state_of(model)), first))
                for config in _configurations(model):
                    draft.describe(config)


def save_pretrained(
    original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """The model's own method, on the first rank and with whole weights."""
    if kwargs.get("state_dict") is not None:
        return original(model, *args, **kwargs)
    state = state_of(model)
    saved = {id(t) for part in adapters_of(model).values() or [state] for t in part.values()}
    with _together(state, all_come=any(map(is_spread, state.values()))) as first:
        needed = {name: tensor for name, tensor in _untied(state).items() if id(tensor) in saved}
        wholes = {id(state[name]): tensor for name, tensor in _gathered(needed, first)}
        kwargs["state_dict"] = {name: wholes.get(id(t), t) for name, t in state.items()}
        return original(model, *args, **kwargs) if first else None


@contextlib.contextmanager
def _together(state: State, all_come: bool) -> Iterator[bool]:
    """Tells whether this is the first rank. If all come, they leave when it is done."""
    if meta := next((name for name, tensor in state.items() if tensor.is_meta), None):
        raise Error(f"{meta} is on the meta device, and has no values to save")
    roll = roll_call_of(state.values())
    if not all_come:
        yield roll.is_first()
        return
    with roll.telling_of_failure():
        yield roll.is_first()
    roll.announce(Intent("the end of saving"))


def _untied(state: State) -> State:
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    return {name: tensor for name, tensor in state.items() if first_names[id(tensor)] == name}


def _gathered(state: State, keep: bool) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in state.items():
        with torch.no_grad():
            full = whole(tensor, name) if is_spread(tensor) else local_part(tensor)
        if keep:
            yield name, full.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


class _Draft:
    """Files that enter a folder only when all are written. Unless `active`, it does nothing."""

    def __init__(self, folder: Path, active: bool) -> None:
        self._folder, self._active = folder, active

    def __enter__(self) -> "_Draft":
        if self._active:
            with self._writing():
                self._folder.mkdir(parents=True, exist_ok=True)
                self._scratch = tempfile.TemporaryDirectory(prefix=".regraft-", dir=self._folder)
                self._path = Path(self._scratch.name)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._active:
            with self._writing(), self._scratch:
                if failure is None:
                    self._publish()

    def write(self, name: str, content: State | str) -> None:
        if self._active:
            with self._writing():
                if isinstance(content, str):
                    (self._path / name).write_text(content)
                else:
                    safetensors.torch.save_file(content, self._path / name, {"format": "pt"})

    def describe(self, config: Any) -> None:
        if self._active:
            with self._writing():
                config.save_pretrained(self._path)

    def _publish(self) -> None:
        """Loaders take the single file if there is one, and else the index. So the folder changes
        from the old weights to the new in one rename or one removal."""
        names = sorted(os.listdir(self._path), key=lambda name: name in (WEIGHTS, INDEX))
        for name in names:
            with (self._path / name).open("rb") as file:
                os.fsync(file.fileno())
            (self._path / name).replace(self._folder / name)
        if ADAPTER_WEIGHTS not in names:
            parts = filter(_PART.fullmatch, os.listdir(self._folder))
            for name in (WEIGHTS, INDEX, *parts):
                if name not in names:
                    (self._folder / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, safetensors.SafetensorError) as error:
            raise Error(f"{self._folder}: error: cannot write the weights: {error}") from error


def _write_parts(draft: _Draft, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
    """The parts have names that no earlier export has used."""
    stem, files, total = f"model-{secrets.token_hex(4)}", dict[str, str](), 0
    part: State = {}
    held = 0

    def flush() -> None:
        draft.write(file := f"{stem}-{len(set(files.values())) + 1:05}.safetensors", part)
        files.update(dict.fromkeys(part, file))
        part.clear()

    for name, tensor in tensors:
        if part and held + tensor.nbytes > _FILE_BYTES:
            flush()
            held = 0
        part[name] = tensor
        held, total = held + tensor.nbytes, total + tensor.nbytes
    if not files:
        draft.write(WEIGHTS, part)
        return
    flush()
    draft.write(
        INDEX, json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2)
    )


def _for_inference(config: Any) -> Any:
    config = copy.copy(config)
    config.inference_mode = True
    return config


def _configurations(model: Any) -> Iterator[Any]:
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], getattr(model, "dtype", None)
        yield config
    if getattr(model, "generation_config", None) is not None:
        yield model.generation_config
