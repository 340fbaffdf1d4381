"""How a parameter is spread over the ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from regraft._compat import private
from regraft._runtime import share_version

STAGES = "regraft_stages"
"""The name of the pipeline's dimension in a parameter's mesh."""


class OnStage(Placement):
    """One rank of the mesh's dimension holds the tensor. The parts of the others have no rows."""

    def __init__(self, stage: int) -> None:
        super().__init__()
        self.stage = stage

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnStage) and other.stage == self.stage

    def __hash__(self) -> int:
        return hash((OnStage, self.stage))

    def __repr__(self) -> str:
        return f"OnStage({self.stage})"

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return OnStage, (self.stage,)


def stage_of(parameter: torch.Tensor) -> int | None:
    placements = parameter.placements if isinstance(parameter, DTensor) else ()
    return next((p.stage for p in placements if isinstance(p, OnStage)), None)


def is_elsewhere(parameter: Any) -> bool:
    """Whether another stage holds it."""
    stage = stage_of(parameter)
    return stage is not None and stage != parameter.device_mesh.get_local_rank(STAGES)


def divides(placement: Placement) -> bool:
    return placement.is_shard() or isinstance(placement, OnStage)


def shard_position(mesh: DeviceMesh) -> tuple[int, int]:
    """This rank's place among those that share a parameter's rows, and their number."""
    return mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)


def padded_rows(rows: int, world: int) -> int:
    return -(-rows // world)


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


def is_spread(parameter: torch.Tensor) -> bool:
    """Whether it takes other ranks to make it whole."""
    return isinstance(parameter, DTensor) and any(map(divides, parameter.placements))


def is_partial(tensor: DTensor) -> bool:
    """Whether it is the mean of what the ranks hold, as a gradient is under `no_sync`."""
    return tensor.placements[-1].is_partial()


def fitting(
    placements: Sequence[Placement], shape: Sequence[int], mesh: DeviceMesh
) -> list[Placement]:
    """Without the sharding and the split that this shape does not allow."""

    def fits(axis: int, placement: Placement) -> bool:
        if isinstance(placement, OnStage):
            return len(shape) > 0
        if not isinstance(placement, Shard) or placement.dim >= len(shape):
            return False
        return axis == mesh.ndim - 1 or shape[placement.dim] % mesh.size(axis) == 0

    return [p if fits(axis, p) else Replicate() for axis, p in enumerate(placements)]


def split_of(parameter: torch.Tensor) -> int | None:
    """The dimension that tensor or expert parallelism has divided, before any sharding."""
    first = parameter.placements[:-1] if isinstance(parameter, DTensor) else ()
    return first[0].dim if first and isinstance(first[0], Shard) else None


def part_index(shape: Sequence[int], split: int | None, mesh: DeviceMesh) -> list[slice]:
    """Where this rank's part of a split lies in the whole."""
    index = [slice(0, size) for size in shape]
    if split is not None:
        size = shape[split] // mesh.size(0)
        index[split] = slice(size * mesh.get_local_rank(0), size * (mesh.get_local_rank(0) + 1))
    return index


def part_shape(parameter: Any) -> list[int]:
    """After its split, and before any sharding."""
    shape = list(parameter.shape)
    if (split := split_of(parameter)) is not None:
        shape[split] //= parameter.device_mesh.size(0)
    if is_elsewhere(parameter):
        shape[0] = 0
    return shape


def local_part(parameter: torch.Tensor) -> torch.Tensor:
    """What this rank holds, outside autograd."""
    return private.stored_part(parameter) if isinstance(parameter, DTensor) else parameter


def own_index(tensor: torch.Tensor) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole."""
    if not isinstance(tensor, DTensor):
        return ()
    index = part_index(tensor.shape, split_of(tensor), tensor.device_mesh)
    if is_elsewhere(tensor):
        index[0] = slice(0, 0)
    elif is_sharded(tensor):
        rank, ranks = shard_position(tensor.device_mesh)
        first, last = index[0].start, index[0].stop
        share = padded_rows(last - first, ranks)
        index[0] = slice(min(first + rank * share, last), min(first + (rank + 1) * share, last))
    return tuple(index)


def own_part(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return whole[own_index(like)]


def part_to_keep(part: torch.Tensor, like: DTensor) -> torch.Tensor:
    """A copy. A shard lies at the start of a buffer that is as large as every other rank's."""
    if not is_sharded(like):
        return part.clone(memory_format=torch.contiguous_format)
    share = padded_rows(part_shape(like)[0], shard_position(like.device_mesh)[1])
    return part.new_zeros(share, *part.shape[1:])[: len(part)].copy_(part).detach()


def unusual_strides(parameter: torch.Tensor) -> tuple[int, ...] | None:
    """Those that it has in the plain model, if they are such as `channels_last` gives. Kernels
    lay their results out after them, and views and random draws follow that."""
    if isinstance(parameter, DTensor):
        with private.as_plain_tensors():
            shape, strides = vars(parameter).get("_regraft_layout", (None, None))
            return strides if shape == parameter.shape else None
    if parameter.layout != torch.strided or (parameter.dim() < 4 and parameter.is_contiguous()):
        return None
    strides = torch.empty_like(parameter, device="meta").stride()
    return None if strides == torch.empty(parameter.shape, device="meta").stride() else strides


def note_strides(tensor: torch.Tensor, plain: torch.Tensor) -> None:
    vars(tensor)["_regraft_layout"] = plain.shape, unusual_strides(plain)


def laid_out(tensor: torch.Tensor, strides: Sequence[int] | None) -> torch.Tensor:
    if strides is None or tensor.stride() == tuple(strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def label(tensor: torch.Tensor) -> str:
    return getattr(tensor, "regraft_name", None) or f"a tensor of the shape {list(tensor.shape)}"


def stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """It changes with every write, also one through `.data` or by a fused optimizer."""
    part = local_part(tensor)
    version = 0 if part.is_inference() else private.version(part)
    return getattr(tensor, "regraft_assignments", 0), version


def place(
    kind: type, value: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]
) -> DTensor:
    """A DTensor of that class, from a whole value. A replicated one keeps the value's storage."""
    with private.as_plain_tensors():
        like = private.new_dtensor(kind, value.detach(), mesh, placements, value.shape)
        part = own_part(value.detach(), like)
        part = part_to_keep(part, like) if is_spread(like) else part.contiguous().detach()
    share_version(made := private.placed_like(like, part), part)
    return made


def padded_shape(parameter: torch.Tensor) -> list[int]:
    """Of the part that each rank holds."""
    shape = part_shape(parameter)
    if isinstance(parameter, DTensor) and is_sharded(parameter):
        shape[0] = padded_rows(shape[0], parameter.device_mesh.shape[-1])
    return shape


def padded_bytes(parameter: torch.Tensor) -> int:
    return math.prod(padded_shape(parameter)) * parameter.itemsize
