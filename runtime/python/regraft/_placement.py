"""How a parameter is spread over the ranks, and how code that is not compiled gets it whole."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from regraft import _private
from regraft._errors import Error
from regraft._runtime import Endpoint


def shard_position(mesh: DeviceMesh) -> tuple[int, int]:
    """This rank's place among those that share a parameter's rows, and their number."""
    return mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)


def padded_rows(rows: int, world: int) -> int:
    return -(-rows // world)


def take_shard(whole: torch.Tensor, rank: int, world: int) -> torch.Tensor:
    """A rank's rows, at the start of a buffer that is as large as every other rank's."""
    share = padded_rows(len(whole), world)
    rows = whole[rank * share : (rank + 1) * share]
    buffer = whole.new_zeros(share, *whole.shape[1:])
    buffer[: len(rows)] = rows
    return buffer[: len(rows)]


def pad(shard: torch.Tensor, rows: int) -> torch.Tensor:
    """The shard with its padding. That needs no copy while it is still in its first buffer."""
    shard = shard.contiguous()
    if len(shard) == rows:
        return shard
    layout = torch.empty(rows, *shard.shape[1:], device="meta")
    if (
        shard.untyped_storage().nbytes()
        >= (shard.storage_offset() + layout.numel()) * shard.itemsize
    ):
        return shard.as_strided(layout.shape, layout.stride())
    return torch.cat([shard, shard.new_zeros(rows - len(shard), *shard.shape[1:])])


def is_sharded(parameter: torch.Tensor) -> bool:
    return isinstance(parameter, DTensor) and parameter.placements[-1].is_shard()


def local_part(parameter: torch.Tensor) -> torch.Tensor:
    """What this rank holds, outside autograd."""
    return _private.stored_part(parameter) if isinstance(parameter, DTensor) else parameter


def padded_bytes(parameter: torch.Tensor) -> int:
    """Of the part that each rank holds."""
    if not isinstance(parameter, DTensor) or not is_sharded(parameter):
        return local_part(parameter).nbytes
    rows, *others = parameter.shape
    ranks = parameter.device_mesh.shape[-1]
    return padded_rows(rows, ranks) * math.prod(others) * parameter.itemsize


def local_parts(parameters: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Contiguous. Gradients flow back through them to the parameters."""
    if not any(isinstance(parameter, DTensor) for parameter in parameters):
        return [parameter.contiguous() for parameter in parameters]
    return _LocalParts.apply(*parameters)  # type: ignore[no-any-return]


class _LocalParts(torch.autograd.Function):
    """One node for all of a graph's parameters, as a `to_local` for each takes 2% of a step."""

    @staticmethod
    def forward(context: Any, *parameters: DTensor) -> Any:
        context.parameters = parameters
        parts = [local_part(parameter).detach().contiguous() for parameter in parameters]
        pairs = zip(parts, parameters, strict=True)
        context.mark_non_differentiable(*(part for part, p in pairs if not p.requires_grad))
        context.set_materialize_grads(False)
        return tuple(parts)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        return tuple(
            None if gradient is None else _private.placed_like(parameter, gradient.contiguous())
            for parameter, gradient in zip(context.parameters, gradients, strict=True)
        )


@torch.compiler.allow_in_graph
def whole(parameter: torch.Tensor, name: str) -> torch.Tensor:
    """The whole parameter, whose gradient is averaged over the ranks.

    In Dynamo's graph this call is only a marker, which regraft removes, and the rules then place
    the collectives. `name` ties the compiled graph to this very parameter. Anywhere else it runs.
    """
    if not isinstance(parameter, DTensor):
        return parameter.view_as(parameter)
    mesh = parameter.device_mesh
    rows = parameter.shape[0] if is_sharded(parameter) else None
    groups = [str(group.group_name) for group in mesh.get_all_groups()]
    return _Whole.apply(parameter.to_local(), groups, shard_position(mesh)[1], rows)  # type: ignore[no-any-return]


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, local: torch.Tensor, groups: list[str], world: int, rows: int | None
    ) -> Any:
        context.groups = groups
        context.held = None if rows is None else len(local)
        return local.view_as(local) if rows is None else _gather(local, groups[-1], world, rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        if gradient.is_sparse:
            raise Error("regraft cannot average a sparse gradient: use sparse=False")
        gradient = _average(gradient, context.groups[-1], context.held)
        for replicas in context.groups[:-1]:
            gradient = _average(gradient, replicas, None)
        return gradient, None, None, None


# As operators, these two stay right when another compiler traces through them.


@torch.library.custom_op("regraft::gather", mutates_args=())
def _gather(shard: torch.Tensor, group: str, world: int, rows: int) -> torch.Tensor:
    return Endpoint({"all": group}).all_gather(pad(shard, padded_rows(rows, world)), rows).detach()


@torch.library.custom_op("regraft::average", mutates_args=())
def _average(gradient: torch.Tensor, group: str, held: int | None) -> torch.Tensor:
    if held is None:
        return Endpoint({"all": group}).all_reduce(gradient, True)
    return Endpoint({"all": group}).reduce_scatter(gradient, True)[:held]


@_gather.register_fake
def _gather_fake(shard: torch.Tensor, group: str, world: int, rows: int) -> torch.Tensor:
    return shard.new_empty(rows, *shard.shape[1:])


@_average.register_fake
def _average_fake(gradient: torch.Tensor, group: str, held: int | None) -> torch.Tensor:
    return gradient.new_empty(gradient.shape if held is None else (held, *gradient.shape[1:]))
