"""How a parameter is spread over the ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from regraft import _private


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
