"""Runs a function on the ranks' own parts of DTensors, where that gives the whole tensors' result.

This is all that an optimizer's step and the clipping of gradients need. Each function here gives
`NotImplemented` for a call that takes whole tensors.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from regraft._compat import private
from regraft._compat.functions import UNSCALE, Function, map_tensors, tensors_in, traits_of, written
from regraft._distributed import history
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.mesh_info import mesh_info_of
from regraft._distributed.placement import divides, is_partial, is_spread, local_part


def elementwise(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The operands are placed alike, or are scalars. So is each column of a foreach function."""
    lists = [given for given in args if isinstance(given, list | tuple) and given]
    others = [given for given in (*args, *kwargs.values()) if isinstance(given, torch.Tensor)]
    columns = list(zip(*lists, strict=False)) if lists else [()]
    models = [_model([*column, *others]) for column in columns]
    targets = written(function, args, kwargs)
    if any(model is None for model in models):
        return NotImplemented
    # A plain scalar may be this rank's own, as its loss is, and then so is a scalar result.
    if not lists and models[0].dim() == 0 and not _are_all_placed(targets or others):  # type: ignore[union-attr]
        return NotImplemented
    causes = _causes(function, args, kwargs, columns, bool(targets))
    result = function(*map_tensors(local_part, args), **map_tensors(local_part, kwargs))
    if targets:
        # A fused optimizer does not count its writes.
        parts = [local_part(target) for target in targets]
        torch.autograd.graph.increment_version([p for p in parts if not p.is_inference()])
        for target, part, cause in zip(targets, parts, itertools.cycle(causes)):
            if part is not target:
                history.record(part, cause)
        if traits_of(function).name == UNSCALE:
            _tell_of_overflow(models[0], args[1])  # type: ignore[arg-type]
        return None if result is None else args[0] if lists else targets[0]
    if lists:
        return result and type(result)(map(_placed, models, result, causes))
    return map_tensors(lambda part: _placed(models[0], part, causes[0]), result)


def _causes(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    columns: Sequence[Sequence[Any]],
    writes: bool,
) -> list[list[object]]:
    """For the history of each column's result. An optimizer's kernel has its scalars on the GPU,
    where reading them would stall it. Autograd's own writes need not be alike on the ranks."""
    name = traits_of(function).name
    if overwrites := writes and name in ("copy", "fill", "zero"):
        args = args[1:]
    reads_scalars = name != UNSCALE and not name.startswith("fused_")
    shared = history.digest_of((*args, *kwargs.values()), reads_scalars)
    shared += [True] * (writes and not isinstance(function, private.Operator))
    return [shared + history.digest_of(column[overwrites:], False) for column in columns]


def _are_all_placed(tensors: Sequence[torch.Tensor]) -> bool:
    return all(isinstance(tensor, DTensor) for tensor in tensors)


def _model(operands: Sequence[object]) -> DTensor | None:
    """The one that the result is placed like."""
    model = scalar = None
    for operand in operands:
        if not isinstance(operand, DTensor):
            if isinstance(operand, torch.Tensor) and operand.dim() > 0:
                return None
        elif is_partial(operand):
            return None
        elif operand.dim() == 0:
            scalar = operand
        elif model is None:
            model = operand
        elif not private.are_placed_alike(model, operand):
            return None
    return scalar if model is None else model


def _placed(model: Any, part: torch.Tensor, causes: Sequence[object]) -> torch.Tensor:
    if part is local_part(model):
        return model  # type: ignore[no-any-return]
    history.record(part, causes)
    return private.placed_like(model, part)


def _tell_of_overflow(gradient: DTensor, found: torch.Tensor) -> None:
    mesh_info = mesh_info_of(gradient.device_mesh)
    with mesh_info.checker.running(
        CollectiveFingerprint("the search for gradients that are not finite")
    ):
        found.copy_(mesh_info.comm.all_reduce(local_part(found), False, "all") > 0)


def reduction(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A sum or a norm over all elements, of one tensor or of each in a list."""
    named = {
        key: given for key, given in kwargs.items() if given is not None and given is not False
    }
    is_sum, rest = traits_of(function).name == "sum", [*args[1:], *named.values()]
    order = 2 if not rest or rest[0] == "fro" else rest[0]
    if len(rest) > (not is_sum) or named.keys() - {"p", "ord"} or not args:
        return NotImplemented
    tensors: list[Any] = list(tensors_in(args[0]))
    if not (isinstance(order, int | float) and order > 0 and _share_their_ranks(tensors)):
        return NotImplemented
    parts = [local_part(tensor) for tensor in tensors]
    if order == math.inf:  # which an empty part would not have
        parts = [part if part.numel() else part.new_zeros(()) for part in parts]
    listed = not isinstance(args[0], torch.Tensor)
    own = function(parts if listed else parts[0], *args[1:], **kwargs)
    results = list(own) if listed else [own]
    if spread := [i for i, tensor in enumerate(tensors) if is_spread(tensor)]:
        by_rank = _from_all_ranks([tensors[i] for i in spread], [results[i] for i in spread])
        totals = by_rank.sum(0) if is_sum else torch.linalg.vector_norm(by_rank, order, 0)
        for i, total in zip(spread, totals, strict=True):
            results[i] = total.to(results[i])
    placed = list(map(private.replicated_like, tensors, results))
    return placed if listed else placed[0]


def _share_their_ranks(tensors: Sequence[Any]) -> bool:
    if not _are_all_placed(tensors) or any(is_partial(t) or t.is_meta for t in tensors):
        return False
    meshes = {id(t.device_mesh): t.device_mesh for t in tensors}.values()
    return len(meshes) <= 1 or len({id(mesh_info_of(mesh)) for mesh in meshes}) == 1


def _from_all_ranks(tensors: Sequence[DTensor], own: Sequence[torch.Tensor]) -> torch.Tensor:
    """A row for each rank. Of the ranks that hold the same part, all but the first give zero."""
    mesh = tensors[0].device_mesh
    mesh_info = mesh_info_of(mesh)

    def counts(tensor: DTensor) -> bool:
        place = tensor.device_mesh.get_coordinate() or ()
        return all(divides(p) or i == 0 for p, i in zip(tensor.placements, place, strict=True))

    row = [x if counts(t) else torch.zeros_like(x) for t, x in zip(tensors, own, strict=True)]
    with mesh_info.checker.running(
        CollectiveFingerprint(f"the sums or norms of {len(row)} sharded tensors")
    ):
        return mesh_info.comm.all_gather(
            torch.stack(row)[None].to(mesh_info.device), mesh.size(), "all"
        )
