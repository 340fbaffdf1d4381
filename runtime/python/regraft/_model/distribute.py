"""Replaces a model's parameters with sharded tensors."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from regraft._compat import private
from regraft._config.layouts import Layout
from regraft._distributed.axes import Groups
from regraft._distributed.buffers import persistent_buffers
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.placement import STAGES, OnStage, note_strides, place
from regraft._distributed.unshard import broadcast, unsharded
from regraft._model.aliases import overlapping
from regraft._model.optimizers import renew_optimizers
from regraft._model.replaced import forward_to, successor
from regraft._model.sharded import ShardedTensor, rebind
from regraft._support.errors import Error


def describe_model(model: nn.Module, layout: Layout, again: bool) -> CollectiveFingerprint:
    """All that must be alike on the ranks for `distribute_model`."""

    def typed(tensor: torch.Tensor) -> str:
        return f"{tensor.dtype} {list(tensor.shape)}{', on the meta device' * tensor.is_meta}"

    parameters = (
        f"the parameter {name} ({typed(p)}, {'trainable' if p.requires_grad else 'frozen'}, "
        f"placement {layout.placements[name]}"
        + f", split along {layout.splits.get(name)}" * (name in layout.splits)
        + f", on the stage {layout.stages.get(name)}" * (name in layout.stages)
        + ")"
        for name, p in private.named_parameters(model)
    )
    buffers = (f"the buffer {name} ({typed(b)})" for name, b in _buffers(model, again).items())
    return CollectiveFingerprint(*parameters, *buffers, "the end of the model")


def check_aliases(model: nn.Module, mesh: DeviceMesh, layout: Layout) -> None:
    """Only a parameter that stays whole, where and as it lies, keeps its memory."""
    parameters = {name: successor(p) for name, p in private.named_parameters(model)}

    def stays(name: str) -> bool:
        is_whole = layout.placements[name] != "shard" and name not in layout.divided
        lies_right = parameters[name].device.type == mesh.device_type
        return is_whole and lies_right and parameters[name].is_contiguous()

    for pair in overlapping(parameters):
        if not all(map(stays, pair)):
            raise Error(
                f"the parameters {' and '.join(pair)} share memory, which distributing them would "
                "end: make them one parameter, and take any transpose or slice of it in forward"
            )


def distribute_model(
    model: nn.Module, meshes: Mapping[Groups, DeviceMesh], layout: Layout, again: bool
) -> None:
    """Keeps tied parameters tied. Buffers and plain parameters get rank 0's values."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for key, parameter in private.own_parameters(module).items():
            owners.setdefault(id(parameter), []).append((module, key))
    # One at a time, so that each whole parameter is freed as soon as it is sharded.
    for name, groups in layout.groups.items():
        path, _, key = name.rpartition(".")
        parameter = private.own_parameters(model.get_submodule(path))[key]
        holders, parameter = owners[id(parameter)], successor(parameter)
        mesh = meshes[groups]
        placements = _placements(layout, name, mesh)
        if isinstance(parameter, ShardedTensor):
            parameter.regraft_name = name
            if (parameter.device_mesh, parameter.placements) != (mesh, placements):
                values = unsharded(parameter.detach(), name)
                rebind(parameter, place(ShardedTensor, values, mesh, placements))
        else:
            values = from_first_rank(parameter.detach(), mesh)
            spread = _as_parameter(place(ShardedTensor, values, mesh, placements), parameter, name)
            forward_to(spread, parameter, name)
        for module, key in holders:
            private.own_parameters(module)[key] = successor(parameter)
    renew_optimizers()
    mesh = next(iter(meshes.values()))
    for name, buffer in _buffers(model, again).items():
        path, _, key = name.rpartition(".")
        # One that was made from a parameter, as a pruning mask is, could not be a graph's input.
        plain = unsharded(buffer, name) if isinstance(buffer, ShardedTensor) else buffer
        private.own_buffers(model.get_submodule(path))[key] = from_first_rank(plain, mesh)


def _placements(layout: Layout, name: str, mesh: DeviceMesh) -> tuple[Placement, ...]:
    made: list[Placement] = [Replicate()] * mesh.ndim
    if name in layout.splits:
        made[0] = Shard(layout.splits[name])
    if name in layout.stages:
        made[(mesh.mesh_dim_names or ()).index(STAGES)] = OnStage(layout.stages[name])
    made[-1] = Shard(0) if layout.placements[name] == "shard" else Replicate()
    return tuple(made)


def _buffers(model: nn.Module, again: bool) -> dict[str, torch.Tensor]:
    """Once the model has run, the others may hold what is each rank's own."""
    return persistent_buffers(model) if again else dict(model.named_buffers(remove_duplicate=False))


def _as_parameter(spread: torch.Tensor, plain: nn.Parameter, name: str) -> nn.Parameter:
    made = nn.Parameter(spread, plain.requires_grad)
    vars(made).update(vars(plain), regraft_name=name)
    note_strides(made, plain)
    private.copy_gradient_hooks(plain, made)
    return made


def from_first_rank(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """The tensor on the mesh's device with rank 0's values. It is the same object if it can be."""
    if tensor.is_meta:
        return tensor
    tensor = tensor.to(mesh.device_type).contiguous()
    for group in mesh.get_all_groups():
        broadcast(tensor, group, 0)
    return tensor
