"""Writes a model's weights as a folder that transformers or peft loads."""

import collections
import contextlib
import copy
import functools
import inspect
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from regraft._checkpoint.drafts import draft_of, scratch_in, writing
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.placement import is_spread, local_part
from regraft._distributed.unshard import unsharded
from regraft._model.state import (
    ADAPTER_WEIGHTS,
    INDEX,
    WEIGHTS,
    State,
    adapter_folder,
    adapters_of,
    checker_of,
    require_values,
    settle,
    state_of,
    untied,
)
from regraft._support.errors import Error

_FILE_BYTES = 2 * 2**30
_MODEL_CARD = "README.md"


def export(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the model's weights and configuration, or a peft model's adapters alone.

    All ranks call it, and the first writes. It holds 2 GiB of weights at a time. Until it is done,
    the folder has its earlier weights.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"regraft.export takes a torch.nn.Module, not a {type(model).__name__}")
    export_with(model, Path(folder), lambda draft: None)


def export_with(model: Any, folder: Path, write_more: Callable[[Path], None]) -> None:
    """What the first rank's `write_more` writes enters the folder with the weights."""
    state, adapters = state_of(model), adapters_of(model)
    with _together(model, state, all_come=True) as first:
        if not first:
            for part in adapters.values() or [untied(state)]:
                collections.deque(_gathered(part, keep=False), maxlen=0)
            return
        with draft_of(folder) as draft, writing(folder):
            for name, adapter in adapters.items():
                _for_inference(model.peft_config[name]).save_pretrained(adapter_folder(draft, name))
                _write(adapter_folder(draft, name) / ADAPTER_WEIGHTS, dict(_gathered(adapter)))
            if not adapters:
                _write_parts(draft, _gathered(untied(state)))
                for config in _configurations(model):
                    config.save_pretrained(draft)
            write_more(draft)


def saving_whole(base: Any) -> dict[str, Any]:
    """The methods for a subclass, if the class is one that saves itself."""
    if not hasattr(base, "save_pretrained"):
        return {}

    @functools.wraps(base.save_pretrained)
    def save(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return save_pretrained(base.save_pretrained, model, *args, **kwargs)

    return {"save_pretrained": save}


def save_pretrained(
    original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """The model's own method, on the first rank, with whole weights and by way of a draft."""
    save = functools.partial(original, model)
    folder, named = _arguments(save, args, kwargs)
    if named.get("state_dict") is not None:
        return _save_drafted(save, folder, named)
    state = state_of(model)
    saved = {id(t) for part in adapters_of(model).values() or [state] for t in part.values()}
    with _together(model, state, all_come=any(map(is_spread, state.values()))) as first:
        needed = {name: tensor for name, tensor in untied(state).items() if id(tensor) in saved}
        wholes = {id(state[name]): tensor for name, tensor in _gathered(needed, first)}
        named["state_dict"] = {name: wholes.get(id(t), t) for name, t in state.items()}
        return _save_drafted(save, folder, named) if first else None


def _arguments(
    save: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Path, dict[str, Any]]:
    """The folder, and all others by name. An override that takes `*args` passes them on."""
    signature = inspect.signature(save)
    signature.bind(*args, **kwargs)
    names = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    names = names or ["save_directory"]
    if len(args) > len(names):
        raise Error("give save_pretrained's arguments after the folder by their names")
    named = dict(zip(names, args, strict=False)) | kwargs
    return Path(named.pop(names[0])), named


def _save_drafted(save: Callable[..., Any], folder: Path, named: dict[str, Any]) -> Any:
    def save_in(draft: Path) -> Any:
        if (folder / _MODEL_CARD).is_file():  # which peft brings up to date
            shutil.copy(folder / _MODEL_CARD, draft)
        state = copy.copy(named["state_dict"])  # which transformers empties
        return save(str(draft), **named | {"state_dict": state})

    place = draft_of if named.get("is_main_process", True) else scratch_in
    if not named.get("push_to_hub"):
        with place(folder) as draft, writing(folder):
            return save_in(draft)
    _save_drafted(save, folder, named | {"push_to_hub": False})  # an upload may fail
    with scratch_in(folder) as draft:
        return save_in(draft)


@contextlib.contextmanager
def _together(model: nn.Module, state: State, all_come: bool) -> Iterator[bool]:
    """Tells whether this is the first rank. If all come, they leave when it is done."""
    require_values(state)
    checker = checker_of(state.values())
    if not all_come:
        yield checker.is_first()
        return
    settle(model)
    with checker.telling_of_failure():
        yield checker.is_first()
    checker.announce(CollectiveFingerprint("the end of saving"))


def _gathered(state: State, keep: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in state.items():
        with torch.no_grad():
            full = unsharded(tensor, name) if is_spread(tensor) else local_part(tensor)
        if keep:
            yield name, full.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _write(file: Path, state: State) -> None:
    safetensors.torch.save_file(state, file, {"format": "pt"})


def _write_parts(draft: Path, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
    """The parts have names that no earlier export has used."""
    stem, files, total = f"model-{secrets.token_hex(4)}", dict[str, str](), 0
    part: State = {}
    held = 0

    def flush() -> None:
        file = f"{stem}-{len(set(files.values())) + 1:05}.safetensors"
        _write(draft / file, part)
        files.update(dict.fromkeys(part, file))
        part.clear()

    for name, tensor in tensors:
        if part and held + tensor.nbytes > _FILE_BYTES:
            flush()
            held = 0
        part[name] = tensor
        held, total = held + tensor.nbytes, total + tensor.nbytes
    if not files:
        _write(draft / WEIGHTS, part)
        return
    flush()
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (draft / INDEX).write_text(json.dumps(index, indent=2))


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
