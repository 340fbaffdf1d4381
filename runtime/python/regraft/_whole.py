"""How code that is not compiled gets a parameter whole."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from regraft._errors import Error
from regraft._peers import key_of, peers_by_key
from regraft._placement import is_sharded, pad, padded_rows, part_shape, split_of
from regraft._roll_call import Intent


@torch.compiler.allow_in_graph
def whole(parameter: torch.Tensor, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The whole parameter, in `dtype` if there is one, whose gradient is averaged over the ranks.

    In Dynamo's graph this call is only a marker, which regraft removes, and the rules then place
    the collectives. `name` ties the compiled graph to this very parameter. Anywhere else it runs.
    """
    if not isinstance(parameter, DTensor):
        return parameter.view_as(parameter).to(dtype=dtype)
    rows = part_shape(parameter)[0] if is_sharded(parameter) else None
    mesh, split = parameter.device_mesh, split_of(parameter)
    part = _Whole.apply(parameter.to_local(), name, key_of(mesh), rows)
    if split is not None:
        part = _Joined.apply(part, name, key_of(mesh), split, mesh.get_local_rank(0))
    return part.to(dtype=dtype)  # type: ignore[no-any-return]


class _Joined(torch.autograd.Function):
    """The ranks have one batch, so each computes the whole gradient and keeps its part."""

    @staticmethod
    def forward(context: Any, part: torch.Tensor, name: str, mesh: str, dim: int, rank: int) -> Any:
        context.place = dim, rank * part.size(dim), part.size(dim)
        return _join(part, name, mesh, dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return gradient.narrow(*context.place).contiguous(), None, None, None, None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: torch.Tensor, name: str, mesh: str, rows: int | None) -> Any:
        context.arguments = name, mesh, None if rows is None else len(local)
        return local.view_as(local) if rows is None else _gather(local, name, mesh, rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        if gradient.is_sparse:
            raise Error("regraft cannot average a sparse gradient: use sparse=False")
        return _average(gradient, *context.arguments), None, None, None


# As operators, these stay right when another compiler traces through them.


@torch.library.custom_op("regraft::gather", mutates_args=())
def _gather(shard: torch.Tensor, name: str, mesh: str, rows: int) -> torch.Tensor:
    peers = peers_by_key(mesh)
    padded = pad(shard, padded_rows(rows, peers.count // peers.replicas))
    with peers.roll.running(Intent(f"comm.all_gather of {name} in uncompiled code")):
        return peers.endpoint.all_gather(padded, rows, peers.shard_group).detach()


@torch.library.custom_op("regraft::join", mutates_args=())
def _join(part: torch.Tensor, name: str, mesh: str, dim: int) -> torch.Tensor:
    peers = peers_by_key(mesh)
    with peers.roll.running(Intent(f"comm.all_gather of the parts of {name} in uncompiled code")):
        return torch.cat(
            peers.endpoint.all_gather(part[None], len(peers.model_ranks), "model").unbind(), dim
        )


@torch.library.custom_op("regraft::average", mutates_args=())
def _average(gradient: torch.Tensor, name: str, mesh: str, held: int | None) -> torch.Tensor:
    peers = peers_by_key(mesh)
    op = "comm.all_reduce" if held is None else "comm.reduce_scatter"
    with peers.roll.running(Intent(f"{op} of the gradient of {name} in uncompiled code")):
        if held is None:
            return peers.endpoint.all_reduce(gradient, True, peers.data_group)
        shard = peers.endpoint.reduce_scatter(gradient, True, peers.shard_group)
        if peers.replicas > 1:
            shard = peers.endpoint.all_reduce(shard, True, "replicate")
        return shard[:held]


@_gather.register_fake
def _gather_fake(shard: torch.Tensor, name: str, mesh: str, rows: int) -> torch.Tensor:
    return shard.new_empty(rows, *shard.shape[1:])


@_join.register_fake
def _join_fake(part: torch.Tensor, name: str, mesh: str, dim: int) -> torch.Tensor:
    return torch.cat([part] * len(peers_by_key(mesh).model_ranks), dim)


@_average.register_fake
def _average_fake(gradient: torch.Tensor, name: str, mesh: str, held: int | None) -> torch.Tensor:
    return gradient.new_empty(gradient.shape if held is None else (held, *gradient.shape[1:]))
