"""Replaces a model's parameters with DTensors."""

import functools
import gc
import warnings
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from regraft import _private
from regraft._errors import Error
from regraft._layouts import Layout
from regraft._placement import expose_writes, part_index, shard_position, take_shard
from regraft._roll_call import Intent


def describe_model(model: nn.Module, layout: Layout) -> Intent:
    """All that must be alike on the ranks for `distribute_model`."""

    def typed(tensor: torch.Tensor) -> str:
        return f"{tensor.dtype} {list(tensor.shape)}{', on the meta device' * tensor.is_meta}"

    parameters = (
        f"the parameter {name} ({typed(p)}, {'trainable' if p.requires_grad else 'frozen'}, "
        f"placement {layout.placements[name]}"
        + f", split along {layout.splits.get(name)}" * (name in layout.splits)
        + ")"
        for name, p in model.named_parameters()
    )
    buffers = (f"the buffer {name} ({typed(buffer)})" for name, buffer in model.named_buffers())
    return Intent(*parameters, *buffers, "the end of the model")


def distribute_model(model: nn.Module, mesh: DeviceMesh, layout: Layout) -> None:
    """Keeps tied parameters tied. Parameters and buffers get rank 0's values."""
    _warn_of_early_optimizer(model)
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(id(parameter), []).append((module, key))
    # One at a time, so that each whole parameter is freed as soon as it is sharded.
    for name, placement in layout.placements.items():
        parameter = model.get_parameter(name)
        spread = _distribute(parameter, mesh, placement == "shard", layout.splits.get(name))
        for module, key in owners[id(parameter)]:
            setattr(module, key, spread)
        if parameter.requires_grad:
            parameter.register_hook(functools.partial(_refuse_gradient, name))
    for module in model.modules():
        for key, buffer in module.named_buffers(recurse=False):
            setattr(module, key, from_first_rank(buffer, mesh))


def _distribute(
    parameter: nn.Parameter, mesh: DeviceMesh, sharded: bool, split: int | None
) -> nn.Parameter:
    """The parameter as a DTensor that holds rank 0's values."""
    whole = from_first_rank(parameter.detach(), mesh)
    local = whole
    if split is not None:
        local = whole[tuple(part_index(whole.shape, split, mesh))].clone(
            memory_format=torch.contiguous_format
        )
    if sharded:
        local = take_shard(local, *shard_position(mesh))
    first = Replicate() if split is None else Shard(split)
    placements = [*[first] * (mesh.ndim - 1), Shard(0) if sharded else Replicate()]
    layout = torch.empty(whole.shape, device="meta")
    spread = DTensor.from_local(local, mesh, placements, shape=layout.shape, stride=layout.stride())
    result = nn.Parameter(spread, parameter.requires_grad)
    vars(result).update(vars(parameter))
    _private.copy_gradient_hooks(parameter, result)
    expose_writes(result)
    return result


def from_first_rank(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """The tensor on the mesh's device with rank 0's values. It is the same object if it can be."""
    if tensor.is_meta:
        return tensor
    tensor = tensor.to(mesh.device_type).contiguous()
    if tensor.numel() > 0:
        as_bytes = tensor.detach().view(-1).view(torch.uint8)  # Gloo rejects some dtypes
        for group in mesh.get_all_groups():
            dist.broadcast(as_bytes, group=group, group_src=0)
    return tensor


def _refuse_gradient(name: str, gradient: torch.Tensor) -> NoReturn:
    raise Error(
        f"forward used {name} as it was before regraft.compile, which nothing trains: reach it as "
        "an attribute of its module or through an nn.ParameterList, not through a list or a closure"
    )


def _warn_of_early_optimizer(model: nn.Module) -> None:
    replaced = set(map(id, model.parameters()))
    optimizers = (o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
    groups = (group for o in optimizers for group in getattr(o, "param_groups", ()))
    if any(id(parameter) in replaced for group in groups for parameter in group["params"]):
        warnings.warn(
            "an optimizer holds this model's parameters, which regraft.compile replaces: it will "
            "not train the model, so build a new one afterwards",
            stacklevel=4,
        )
