"""How code that is not compiled gets a parameter whole, and averages its gradient."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from regraft._compat import private
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.mesh_info import key_of, mesh_info_by_key
from regraft._distributed.placement import (
    is_partial,
    is_sharded,
    local_part,
    pad,
    padded_rows,
    part_index,
    part_shape,
    split_of,
)
from regraft._support.errors import Error

_UNCOMPILED = " in uncompiled code"


@torch.compiler.allow_in_graph
def unsharded(parameter: torch.Tensor, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The whole parameter, in `dtype` if there is one, whose gradient is averaged over the ranks.

    In Dynamo's graph this call is only a marker, which regraft removes, and the rules then place
    the collectives. `name` ties the compiled graph to this very parameter. Anywhere else it runs.
    """
    if private.is_asked_for_example(unsharded):
        return _example(parameter, dtype or parameter.dtype)
    if not isinstance(parameter, DTensor):
        return parameter.view_as(parameter).to(dtype=dtype)
    with private.outside_transforms():
        return _Unshard.apply(parameter, name).to(dtype=dtype)  # type: ignore[no-any-return]


def _example(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Dynamo then takes the marker for a leaf, as the plain model's parameter is."""
    if isinstance(parameter, DTensor):
        made = local_part(parameter).new_empty(parameter.shape, dtype=dtype)
    else:
        made = parameter.detach().to(dtype)
    return made.requires_grad_(parameter.requires_grad)


def reshard(own: torch.Tensor, like: torch.Tensor, name: str) -> torch.Tensor:
    """The mean of the ranks' own whole tensors, placed like the other."""
    if not isinstance(like, DTensor):
        return own
    return _Reshard.apply(own, _Placing(like, name))  # type: ignore[no-any-return]


class _Placing:
    """All that gathering and averaging need to know of a DTensor, without its values."""

    def __init__(self, tensor: DTensor, name: str) -> None:
        self.name, self.mesh, self.split = name, tensor.device_mesh, split_of(tensor)
        self.partial, self.place = is_partial(tensor), private.placer(tensor)
        self.rows = part_shape(tensor)[0] if is_sharded(tensor) else None
        self.held = None if self.rows is None else len(local_part(tensor))


class _Unshard(torch.autograd.Function):
    """Each of the two functions is the other's backward, so they have derivatives of any order."""

    @staticmethod
    def forward(context: Any, tensor: DTensor, name: str) -> torch.Tensor:
        placing = context.placing = _Placing(tensor, name)
        context.set_materialize_grads(False)
        local = part = local_part(tensor).detach()
        if local.is_meta and not private.is_fake(local):
            return local.new_empty(tensor.shape)
        if all(placement.is_replicate() for placement in tensor.placements):
            return local
        mesh, part = key_of(placing.mesh), part.to(placing.mesh.device_type)
        if placing.partial:
            group = "all" if placing.split is None else "data"
            part = _average(part, name, mesh, group)
        if placing.rows is not None:
            part = _gather(part, name, mesh, placing.rows)
        if placing.split is not None:
            part = _join(part, name, mesh, placing.split)
        return part.to(local.device)

    @staticmethod
    @private.never_compiled
    def backward(context: Any, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else _Reshard.apply(gradient, context.placing), None


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, placing: _Placing) -> DTensor:
        context.placing = placing
        if own.is_sparse:
            raise Error("regraft cannot average a sparse gradient: use sparse=False")
        name, mesh, mean = placing.name, key_of(placing.mesh), own.contiguous()
        if placing.split is None and placing.rows is None:
            return placing.place(_average(mean, name, mesh, "all"))
        # Ranks that share a batch average too: they may have rounded, or drawn, differently.
        if mesh_info_by_key(mesh).data_group == "data":
            mean = _average(mean, name, mesh, "model")
            mean = mean[tuple(part_index(own.shape, placing.split, placing.mesh))].contiguous()
        if placing.held is None:
            return placing.place(_average(mean, name, mesh, "data"))
        return placing.place(_scatter(mean, name, mesh, placing.held))

    @staticmethod
    @private.never_compiled
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        if not isinstance(gradient, DTensor):
            gradient = _Reshard.apply(gradient, context.placing)
        return _Unshard.apply(gradient, f"the gradient of {context.placing.name}"), None


# As operators, these stay right when another compiler traces through them.


@torch.library.custom_op("regraft::gather", mutates_args=())
def _gather(shard: torch.Tensor, name: str, mesh: str, rows: int) -> torch.Tensor:
    mesh_info = mesh_info_by_key(mesh)
    padded = pad(shard, padded_rows(rows, mesh_info.count // mesh_info.replicas))
    with mesh_info.checker.running(
        CollectiveFingerprint(f"comm.all_gather of {name}{_UNCOMPILED}")
    ):
        return mesh_info.comm.all_gather(padded, rows, mesh_info.shard_group).detach()


@torch.library.custom_op("regraft::join", mutates_args=())
def _join(part: torch.Tensor, name: str, mesh: str, dim: int) -> torch.Tensor:
    mesh_info = mesh_info_by_key(mesh)
    with mesh_info.checker.running(
        CollectiveFingerprint(f"comm.all_gather of the parts of {name}{_UNCOMPILED}")
    ):
        return torch.cat(
            mesh_info.comm.all_gather(part[None], len(mesh_info.model_ranks), "model").unbind(), dim
        )


@torch.library.custom_op("regraft::average", mutates_args=())
def _average(gradient: torch.Tensor, name: str, mesh: str, group: str) -> torch.Tensor:
    mesh_info = mesh_info_by_key(mesh)
    with mesh_info.checker.running(
        CollectiveFingerprint(f"comm.all_reduce of the gradient of {name}{_UNCOMPILED}")
    ):
        return mesh_info.comm.all_reduce(gradient, True, group)


@torch.library.custom_op("regraft::scatter", mutates_args=())
def _scatter(gradient: torch.Tensor, name: str, mesh: str, held: int) -> torch.Tensor:
    mesh_info = mesh_info_by_key(mesh)
    with mesh_info.checker.running(
        CollectiveFingerprint(f"comm.reduce_scatter of the gradient of {name}{_UNCOMPILED}")
    ):
        shard = mesh_info.comm.reduce_scatter(gradient, True, mesh_info.shard_group)
        if mesh_info.replicas > 1:
            shard = mesh_info.comm.all_reduce(shard, True, "replicate")
        return shard[:held]


@_gather.register_fake
def _gather_fake(shard: torch.Tensor, name: str, mesh: str, rows: int) -> torch.Tensor:
    return shard.new_empty(rows, *shard.shape[1:])


@_join.register_fake
def _join_fake(part: torch.Tensor, name: str, mesh: str, dim: int) -> torch.Tensor:
    return torch.cat([part] * len(mesh_info_by_key(mesh).model_ranks), dim)


@_average.register_fake
def _average_fake(gradient: torch.Tensor, name: str, mesh: str, group: str) -> torch.Tensor:
    return torch.empty_like(gradient)


@_scatter.register_fake
def _scatter_fake(gradient: torch.Tensor, name: str, mesh: str, held: int) -> torch.Tensor:
    return gradient.new_empty(held, *gradient.shape[1:])
