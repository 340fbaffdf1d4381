"""Makes one value of what the ranks have each written to their whole copy of a tensor."""

import torch
from torch.distributed.tensor import DTensor

from regraft._distributed import history
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.mesh_info import MeshInfo, mesh_info_of
from regraft._distributed.placement import is_spread
from regraft._distributed.shared_batch import checksum
from regraft._support.errors import Error

_CHECKED_AT_ONCE = 2**24
_LEAST_TOLERANCE = 1e-5


def agreed(
    tensor: DTensor, name: str, after: torch.Tensor, before: torch.Tensor | None
) -> torch.Tensor:
    """As in one process that made every rank's write, an element has the value of the ranks that
    changed it. If they differ on one, all raise. Without `before`, the first rank's value wins."""
    if after.is_meta or tensor.device_mesh.size() == 1:
        return after
    mesh_info = mesh_info_of(tensor.device_mesh)
    digest = checksum(list(after.reshape(-1).split(_CHECKED_AT_ONCE)), after.device.type)()
    digests = mesh_info.checker.post(
        CollectiveFingerprint(f"a write to {name}"), [digest]
    ).by_rank()
    if (digests == digest).all():
        if not is_spread(tensor):  # as after a broadcast of what one rank has changed alone
            history.forget(tensor)
        return after
    exact = torch.complex128 if after.is_complex() else torch.float64
    mine = after.to(mesh_info.device, exact)
    if before is None:
        changed = torch.full_like(mine, mesh_info.checker.is_first(), dtype=torch.bool)
    else:
        changed = ~torch.isclose(mine, before.to(mine), 0, 0, equal_nan=True)
    writers = _sum(mesh_info, changed.float())
    merged = torch.where(writers > 0, _sum(mesh_info, mine.where(changed, 0)) / writers, mine)
    conflicts = changed & ~_is_close(mine, merged, after.dtype)
    if mesh_info.checker.announce(
        CollectiveFingerprint(f"the merging of writes to {name}"), [bool(conflicts.any())]
    )[0]:
        raise Error(
            f"the ranks write different values to {name}, and one model can have only one: compute "
            "the value alike on all ranks, from the same seed or after an all_reduce of what it "
            "takes from the batch"
        )
    return merged.to(after)


def _sum(mesh_info: MeshInfo, x: torch.Tensor) -> torch.Tensor:
    return mesh_info.comm.all_reduce(x, False, "all")


def _is_close(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """GPUs may round the same computation differently."""
    inexact = dtype.is_floating_point or dtype.is_complex
    tolerance = max(_LEAST_TOLERANCE, 2 * torch.finfo(dtype).eps) if inexact else 0
    scale = float(b.abs().nan_to_num(0, 0).mean())
    return torch.isclose(a, b, tolerance, tolerance * scale, equal_nan=True)
