"""Makes a distributed tensor whole, and averages its gradient, outside compiled code.

A module's forward gets its weights as the rules say. Everything else, such as a checkpoint, needs
the very numbers, and takes the plain collectives that follow from the tensor's placements.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from regraft._compat import private
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.mesh_info import spread_of
from regraft._distributed.placement import (
    STAGES,
    is_elsewhere,
    is_partial,
    is_sharded,
    laid_out,
    local_part,
    pad,
    padded_rows,
    part_index,
    part_shape,
    split_of,
    stage_of,
)
from regraft._support.errors import Error

UNCOMPILED = " in uncompiled code"


class Gather(Protocol):
    """Between a rank's part, with its padding, and the whole."""

    def gather(self, part: torch.Tensor) -> torch.Tensor: ...
    def reduce(self, gradient: torch.Tensor) -> torch.Tensor: ...


@torch.compiler.allow_in_graph
def unsharded(
    parameter: torch.Tensor,
    name: str,
    dtype: torch.dtype | None = None,
    strides: Sequence[int] | None = None,
) -> torch.Tensor:
    """The whole parameter, in any `dtype` and `strides`, whose gradient is averaged over the ranks.

    In Dynamo's graph this call is only a marker, which regraft removes, and the rules then place
    the collectives. `name` ties the compiled graph to this very parameter. Anywhere else it runs.
    """
    if private.is_asked_for_example(unsharded):
        return _example(parameter, dtype or parameter.dtype, strides)
    name = getattr(parameter, "regraft_name", None) or name  # blocks that repeat share a marker
    return laid_out(gathered(parameter, name, None).to(dtype=dtype), strides)


def gathered(tensor: torch.Tensor, name: str, way: Gather | None) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor.view_as(tensor)
    with private.outside_transforms():
        return _Unshard.apply(tensor, name, way)  # type: ignore[no-any-return]


def _example(
    parameter: torch.Tensor, dtype: torch.dtype, strides: Sequence[int] | None
) -> torch.Tensor:
    """Dynamo then takes the marker for a leaf, as the plain model's parameter is."""
    if isinstance(parameter, DTensor):
        made = local_part(parameter).new_empty(parameter.shape, dtype=dtype)
    else:
        made = parameter.detach().to(dtype)
    made = laid_out(made, strides)
    with private.outside_transforms():
        return made.requires_grad_(parameter.requires_grad)


def reshard(own: torch.Tensor, like: torch.Tensor, name: str) -> torch.Tensor:
    """The mean of the ranks' own whole tensors, placed like the other."""
    if not isinstance(like, DTensor):
        return own
    return _Reshard.apply(own, _Placing(like, name))  # type: ignore[no-any-return]


def broadcast(tensor: torch.Tensor, group: dist.ProcessGroup, source: int) -> None:
    """Of a contiguous one, as bytes: Gloo rejects some dtypes."""
    if tensor.numel() > 0:
        dist.broadcast(tensor.detach().view(-1).view(torch.uint8), group=group, group_src=source)


class _Placing:
    """All that gathering and averaging need to know of a DTensor, without its values."""

    def __init__(self, tensor: DTensor, name: str, way: Gather | None = None) -> None:
        self.name, self.mesh, self.split = name, tensor.device_mesh, split_of(tensor)
        self.partial, self.place = is_partial(tensor), private.placer(tensor)
        self.rows = part_shape(tensor)[0] if is_sharded(tensor) else None
        self.held = None if self.rows is None else len(local_part(tensor))
        self.stage, self.is_elsewhere = stage_of(tensor), is_elsewhere(tensor)
        self.shape, self.way = tensor.shape, way

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        mesh_info, data, shard, split = spread_of(self.mesh)
        if self.partial:
            holders = mesh_info.axes.outside("" if self.stage is None else "pp")
            part = self._average(part, holders if self.split is None else data)
        if self.rows is not None:
            with self._running(f"comm.all_gather of {self.name}"):
                part = mesh_info.comm.all_gather(part, self.rows, shard).detach()
        if self.split is not None:
            with self._running(f"comm.all_gather of the parts of {self.name}"):
                parts = mesh_info.comm.all_gather(part[None], self.mesh.size(0), split)
            part = torch.cat(parts.unbind(), self.split)
        if self.stage is not None:
            part = part.new_empty(self.shape) if self.is_elsewhere else part.contiguous()
            with self._running(f"the broadcast of {self.name} from its stage"):
                broadcast(part, self.mesh.get_group(STAGES), self.stage)
        return part

    def reduce(self, gradient: torch.Tensor) -> torch.Tensor:
        mesh_info, data, shard, split = spread_of(self.mesh)
        own_rows = slice(0) if self.is_elsewhere else ...
        if self.split is None and self.rows is None:
            mean = self._average(gradient, "all")
            return mean[own_rows].clone() if self.is_elsewhere else mean
        # Ranks that share a batch average too: they may have rounded, or drawn, differently.
        if split:
            gradient = self._average(gradient, split)
            gradient = gradient[tuple(part_index(gradient.shape, self.split, self.mesh))]
        gradient = gradient[own_rows].contiguous()
        if self.rows is None:
            return self._average(gradient, data)
        with self._running(f"comm.reduce_scatter of the gradient of {self.name}"):
            mean = mesh_info.comm.reduce_scatter(gradient, True, shard)
            copies = mesh_info.axes.outside(shard, data)
            return mesh_info.comm.all_reduce(mean, True, copies) if copies else mean

    def _average(self, own: torch.Tensor, group: str) -> torch.Tensor:
        with self._running(f"comm.all_reduce of the gradient of {self.name}"):
            return spread_of(self.mesh).mesh_info.comm.all_reduce(own, True, group)

    def _running(self, phrase: str) -> AbstractContextManager[object]:
        checker = spread_of(self.mesh).mesh_info.checker
        return checker.running(CollectiveFingerprint(phrase + UNCOMPILED))


class _Unshard(torch.autograd.Function):
    """Each of the two functions is the other's backward, so they have derivatives of any order."""

    @staticmethod
    def forward(context: Any, tensor: DTensor, name: str, way: Gather | None) -> torch.Tensor:
        placing = context.placing = _Placing(tensor, name, way)
        context.set_materialize_grads(False)
        local = local_part(tensor).detach()
        if local.is_meta:
            return local.new_empty(tensor.shape)
        if all(placement.is_replicate() for placement in tensor.placements):
            return local
        part = local.to(placing.mesh.device_type)
        if placing.rows is not None:
            part = pad(part, padded_rows(placing.rows, placing.mesh.shape[-1]))
        return (placing.way or placing).gather(part).to(local.device)

    @staticmethod
    @private.never_compiled
    def backward(context: Any, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else _Reshard.apply(gradient, context.placing), None, None


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, placing: _Placing) -> DTensor:
        context.placing = placing
        if own.is_sparse:
            raise Error("regraft cannot average a sparse gradient: use sparse=False")
        mean = (placing.way or placing).reduce(own.contiguous())
        return placing.place(mean if placing.held is None else mean[: placing.held])

    @staticmethod
    @private.never_compiled
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        if not isinstance(gradient, DTensor):
            gradient = _Reshard.apply(gradient, context.placing)
        return _Unshard.apply(gradient, f"the gradient of {context.placing.name}", None), None
