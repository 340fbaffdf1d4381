"""Saves a model with its optimizer, and resumes from that on any number of ranks."""

import io
import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim import Optimizer

from regraft._checkpoint.load import leave_meta
from regraft._checkpoint.optimizer_state import check_optimizer, optimizer_state, restore_optimizer
from regraft._checkpoint.shards import Route, Shards, write_shards
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._model.state import checker_of, mesh_of, require_values, settle, state_of
from regraft._support.errors import Error, first_line


def save_checkpoint(
    model: nn.Module, optimizer: Optimizer, folder: str | os.PathLike[str], extra: Any = None
) -> None:
    """All ranks call it, and each writes its own part. Until it is done, the folder has its earlier
    checkpoint. `extra` is the first rank's, and may be whatever `torch.save` takes."""
    _check_arguments("save_checkpoint", model, optimizer)
    save_states(model, [optimizer], Path(folder), extra)


def save_states(
    model: nn.Module, optimizers: Sequence[Optimizer], folder: Path, extra: Any = None
) -> None:
    def state() -> dict[str, Any]:
        require_values(own := state_of(model))
        try:
            torch.save(extra, packed := io.BytesIO())
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise Error(f"a checkpoint's extra cannot be pickled: {first_line(error)}") from error
        saved = set(map(id, own.values()))
        return {
            "model": get_model_state_dict(model),
            **{key: optimizer_state(model, each, saved) for key, each in _by_key(optimizers)},
            "extra": {"pickle": packed.getvalue()},
        }

    save_together(model, state, folder)


def _by_key(optimizers: Sequence[Optimizer]) -> list[tuple[str, Optimizer]]:
    return [(f"optimizer_{i}" if i else "optimizer", each) for i, each in enumerate(optimizers)]


def save_together(model: nn.Module, state: Callable[[], dict[str, Any]], folder: Path) -> None:
    checker = checker_of(model.parameters())
    with checker.telling_of_failure():
        made = state()
    settle(model)
    write_shards(made, folder, mesh_of(model.parameters()))


def load_checkpoint(model: nn.Module, optimizer: Optimizer, folder: str | os.PathLike[str]) -> Any:
    """Restores what `save_checkpoint` saved, and returns its `extra`. All ranks call it. The model
    may be on the meta device. It unpickles, so the folder must be one that you trust."""
    _check_arguments("load_checkpoint", model, optimizer)
    return load_states(model, [optimizer], Path(folder))


def load_states(
    model: nn.Module, optimizers: Sequence[Optimizer], folder: Path, skipped: tuple[str, ...] = ()
) -> Any:
    """The model's tensors whose names start with one of `skipped` keep their values."""
    checker = checker_of(model.parameters())
    with checker.telling_of_failure():  # nothing changes until all ranks have found all
        shards = Shards(folder)
        _check_model(model, shards)
        for key, optimizer in _by_key(optimizers):
            check_optimizer(model, optimizer, shards, (key,))
    checker.announce(CollectiveFingerprint("loading a checkpoint"))
    leave_meta(model)
    with checker.telling_of_failure():
        own: dict[str, Any] = get_model_state_dict(model)

        def place(route: Route, like: torch.Tensor) -> torch.Tensor | None:
            tensor = own[route[0]] if len(route) == 1 else None
            if not isinstance(tensor, torch.Tensor) or tensor.shape != like.shape:
                return None
            return torch.empty_like(tensor) if route[0].startswith(skipped) else tensor

        saved = shards.read(("model",), place)
        set_model_state_dict(model, own | {k: saved[k] for k in saved if not k.startswith(skipped)})
        for key, optimizer in _by_key(optimizers):
            restore_optimizer(model, optimizer, shards, (key,))
        packed = shards.read(("extra",)).get("pickle")
        extra = packed and torch.load(io.BytesIO(packed), "cpu", weights_only=False)
    checker.announce(CollectiveFingerprint("the end of loading a checkpoint"))
    return extra


def _check_model(model: nn.Module, shards: Shards) -> None:
    own = {name.replace("_orig_mod.", ""): value for name, value in model.state_dict().items()}
    saved = {route[0]: like for route, like in shards.below(("model",)).items()}
    for name in sorted(own.keys() | saved.keys()):
        if name.endswith("_extra_state") and name in own:
            continue  # its module reads it as it likes
        ours, theirs = (_shape_in(side, name) for side in (own, saved))
        if ours != theirs:
            raise shards.error(
                f"{name} is {theirs} there, but {ours} in the model: build it as the job that "
                "saved did"
            )


def _shape_in(state: dict[str, Any], name: str) -> str:
    if name not in state:
        return "absent"
    return str(list(state[name].shape)) if isinstance(state[name], torch.Tensor) else "no tensor"


def _check_arguments(function: str, model: object, optimizer: object) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        given = f"a {type(model).__name__} and a {type(optimizer).__name__}"
        raise Error(f"regraft.{function} takes a module and its optimizer, not {given}")
