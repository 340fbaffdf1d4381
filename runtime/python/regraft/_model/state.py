"""A model's tensors, as checkpoints name them."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from regraft._compat import private
from regraft._distributed import history
from regraft._distributed.buffers import average_statistics
from regraft._distributed.collective_checker import CollectiveChecker, CollectiveFingerprint
from regraft._distributed.mesh_info import mesh_info_of
from regraft._support.errors import Error

State = dict[str, torch.Tensor]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def state_of(model: nn.Module) -> State:
    """The stored objects themselves, so a tied weight is one object under several names."""
    return {
        k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, torch.Tensor)
    }


def untied(state: State) -> State:
    """Each tensor under its first name."""
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    return {name: tensor for name, tensor in state.items() if first_names[id(tensor)] == name}


def require_values(state: State) -> None:
    if meta := next((name for name, tensor in state.items() if tensor.is_meta), None):
        raise Error(f"{meta} is on the meta device, and has no values to save")


def settle(model: nn.Module) -> None:
    """Before all ranks save it: they hold one model, or all raise."""
    parameters = dict(private.named_parameters(model))
    if (mesh := mesh_of(parameters.values())) is not None and mesh.size() > 1:
        mesh_info, digest = mesh_info_of(mesh), history.combined(parameters.values())
        figures = mesh_info.checker.post(
            CollectiveFingerprint("the start of saving"), [digest]
        ).by_rank()
        history.require_alike(mesh_info.checker, parameters, figures[:, 0])
        average_statistics(mesh_info, model)


def adapter_folder(folder: Path, adapter: str) -> Path:
    return folder if adapter == "default" else folder / adapter


def adapters_of(model: Any) -> dict[str, State]:
    """If it is a peft model, each adapter's tensors under the names of its file."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return {}
    # peft would gather the DTensors that it is shown, so it chooses among stand-ins.
    state = state_of(model)
    shown = {key: torch.empty(t.shape, device="meta") for key, t in state.items()}
    stored = {id(shown[key]): tensor for key, tensor in state.items()}

    def adapter(name: str) -> State:
        chosen = peft.get_peft_model_state_dict(model, dict(shown), name)
        if all(id(tensor) in stored for tensor in chosen.values()):
            return {key: stored[id(tensor)] for key, tensor in chosen.items()}
        return dict(peft.get_peft_model_state_dict(model, dict(state), name))  # it computes them

    return {name: adapter(name) for name in model.peft_config}


def mesh_of(tensors: Iterable[torch.Tensor]) -> DeviceMesh | None:
    return next((tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)), None)


def checker_of(tensors: Iterable[torch.Tensor]) -> CollectiveChecker:
    mesh = mesh_of(tensors)
    return CollectiveChecker() if mesh is None else mesh_info_of(mesh).checker
