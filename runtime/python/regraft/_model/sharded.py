"""Tensors that are spread over the ranks and behave as whole ones.

A `ShardedTensor` is a DTensor, so checkpoints and optimizers take it. What can be done on each
rank's own part is done there. Any other call gathers its operands, runs on those plain copies, and
stores what it has written to them.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from regraft._compat import private
from regraft._compat.functions import (
    Function,
    Kind,
    ignores_gradients,
    map_tensors,
    tensors_in,
    traits_of,
)
from regraft._distributed.placement import (
    OnStage,
    fitting,
    is_elsewhere,
    is_partial,
    is_spread,
    label,
    local_part,
    part_to_keep,
    place,
    stage_of,
)
from regraft._distributed.unshard import reshard, unsharded
from regraft._distributed.writes import agreed
from regraft._model import on_parts
from regraft._model.copies import call_on_copies, describe, expect_plain_gradient
from regraft._runtime import share_version
from regraft._support.errors import Error
from regraft._tracing.semantics import traced_dtensor


class ShardedTensor(DTensor):
    regraft_name: str | None = None
    """A parameter's, which its aliases and its gradient tell too."""
    regraft_assignments = 0
    regraft_averages = False

    @classmethod
    @private.never_compiled
    def __torch_function__(
        cls, function: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with private.as_plain_tensors():
            if traits_of(function).kind is Kind.METADATA:
                result = describe(function, args, kwargs or {})
                return (
                    map_tensors(_as_sharded, result) if function is torch.autograd.grad else result
                )
            if ignores_gradients(function):
                with torch.no_grad():
                    return _call(function, args, kwargs or {})
            return _call(function, args, kwargs or {})

    @classmethod
    @private.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Calls from C++ come here, such as those of autograd and of `torch.func`."""
        with private.as_plain_tensors(), torch.no_grad():
            for tensor in tensors_in(args):
                expect_plain_gradient(tensor)
            return _call(function, args, kwargs or {}, dispatched=True)

    __tensor_unflatten__ = staticmethod(traced_dtensor)

    @property
    @private.never_compiled
    def grad(self) -> torch.Tensor | None:
        with private.as_plain_tensors():
            return _as_sharded(super().grad)  # type: ignore[no-any-return]

    @grad.setter
    @private.never_compiled
    def grad(self, gradient: torch.Tensor | None) -> None:
        """A plain gradient is this rank's own, so it is averaged."""
        if isinstance(gradient, torch.Tensor) and not isinstance(gradient, DTensor):
            if gradient.shape != self.shape:
                raise RuntimeError(f"the gradient of {label(self)} has another size than it")
            gradient = reshard(gradient.detach(), self, label(self))
        with private.as_plain_tensors():
            torch.Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @private.never_compiled
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        """Its gradient is averaged over the ranks, unless `grad_placements` says otherwise."""
        if grad_placements is None or all(p == Partial("avg") for p in grad_placements):
            return unsharded(self, label(self))  # type: ignore[no-any-return]
        return super().full_tensor(grad_placements=grad_placements)

    def register_hook(self, hook: Callable[[torch.Tensor], Any]) -> Any:
        def given_one(gradient: torch.Tensor | None) -> Any:
            """A compiled graph passes None for a weight that the loss does not depend on."""
            return None if gradient is None else hook(_as_sharded(gradient))

        return super().register_hook(given_one)

    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        """A checkpoint has it from the ranks of its stage."""
        twin = _within_stage(self)
        return [] if twin is None else DTensor.__create_write_items__(twin, fqn, twin)

    def __create_chunk_list__(self) -> Any:
        twin = _within_stage(self)
        return [] if twin is None else DTensor.__create_chunk_list__(twin)

    def __repr__(self) -> str:  # type: ignore[override]
        """It never communicates."""
        return super().__repr__() if _needs_others(self) else repr(local_part(self))

    def __format__(self, spec: str) -> str:
        return format(repr(self) if _needs_others(self) else local_part(self), spec)

    @private.never_compiled
    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        part = local_part(self).detach()
        made = private.placed_like(self, part_to_keep(part, self))
        share_version(made, local_part(made))
        vars(made).update(copy.deepcopy(users_attributes(self), memo))
        made.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return made.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved whole, as a plain tensor."""
        plain = unsharded(self.detach(), label(self)).requires_grad_(self.requires_grad)
        saved = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        return saved.__reduce_ex__(protocol)


def _check_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """PyTorch would leave the plain tensor with no memory, and crash at its next use."""
    if isinstance(data, ShardedTensor) and not isinstance(tensor, DTensor):
        raise Error(
            f"a plain tensor cannot share the memory of {label(data)}, which is distributed: "
            "copy it with q.data.copy_(p), or assign p.full_tensor().detach().clone()"
        )


private.allow_foreach(ShardedTensor)
private.before_assigning_data(_check_data)


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if not key.startswith("regraft_")}


def distribute(value: torch.Tensor, like: DTensor) -> ShardedTensor:
    """Of a whole value that all ranks have, placed like the other as far as its shape allows."""
    placements = fitting(like.placements, value.shape, like.device_mesh)
    return place(ShardedTensor, value, like.device_mesh, placements)  # type: ignore[return-value]


def _within_stage(tensor: DTensor) -> DTensor | None:
    """With PyTorch's own placements, as if each stage had a copy."""
    if is_elsewhere(tensor):
        return None
    if stage_of(tensor) is None:
        return tensor
    placements = [Replicate() if isinstance(p, OnStage) else p for p in tensor.placements]
    part, mesh = local_part(tensor), tensor.device_mesh
    return private.new_dtensor(DTensor, part, mesh, placements, tensor.shape)


def _needs_others(tensor: DTensor) -> bool:
    return is_spread(tensor) or is_partial(tensor)


def _as_sharded(tensor: Any) -> Any:
    if type(tensor) is DTensor:
        tensor.__class__ = ShardedTensor
    return tensor


def _call(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], dispatched: bool = False
) -> Any:
    name, kind, _ = traits_of(function)
    first = args[0] if args else None
    if name in ("detach", "data", "alias") and isinstance(first, ShardedTensor):
        return assign(*args) if len(args) == 2 else _alias(first, dispatched)
    if _is_whole_view(name, args):  # by which PyTorch finds a leaf's autograd node
        return _alias(args[0], dispatched) if dispatched else function(*args)
    if name.startswith("new_empty") and _has_its_shape(args) and not private.in_custom_function():
        # So autograd makes room for a gradient, and an asynchronous checkpoint for its copy.
        options = {key: kwargs[key] for key in ("dtype", "device") if key in kwargs}
        return _call(torch.empty_like, [first], options, dispatched)
    if kind is Kind.FACTORY and isinstance(first, DTensor):
        return function(local_part(first), *args[1:], **kwargs)
    if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], DTensor):
        args = [first, local_part(args[1]).new_empty(()), *args[2:]]
    if kind in (Kind.ELEMENTWISE, Kind.REDUCTION):
        run = on_parts.elementwise if kind is Kind.ELEMENTWISE else on_parts.reduction
        if dispatched or not _is_in_autograd(name, args, kwargs):
            result = run(function, args, kwargs)
            if result is not NotImplemented:
                return result if result is first else map_tensors(_as_sharded, result)
        if isinstance(first, list | tuple) and len(first) > 1:
            return _call_for_each(function, args, kwargs, dispatched)
    return call_on_copies(function, args, kwargs, dispatched)


def _is_whole_view(name: str, args: Sequence[Any]) -> bool:
    if name == "view_as":
        return isinstance(args[0], ShardedTensor) and args[-1] is args[0]
    return name == "view" and _has_its_shape(args)


def _has_its_shape(args: Sequence[Any]) -> bool:
    """Whether a sharded tensor is followed by its own shape."""
    if len(args) < 2 or not isinstance(args[0], ShardedTensor):
        return False
    return isinstance(args[1], list | tuple) and tuple(args[1]) == args[0].shape


def _call_for_each(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], dispatched: bool
) -> Any:
    """A foreach function gathers only the tensors that it must, and those one at a time."""

    def column(i: int) -> list[Any]:
        return [given[i : i + 1] if isinstance(given, list | tuple) else given for given in args]

    results = [_call(function, column(i), kwargs, dispatched) for i in range(len(args[0]))]
    return results[0] and [result[0] for result in results]


def _is_in_autograd(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """An autograd Function of the user's computes with this rank's batch, so on plain tensors."""
    if not torch.is_grad_enabled():
        return private.in_custom_function()
    if name.endswith("_like"):
        return bool(kwargs.get("requires_grad"))
    return any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))


def _alias(tensor: ShardedTensor, dispatched: bool) -> torch.Tensor:
    alias: Any = private.placed_like(tensor, local_part(tensor))
    alias.regraft_name = tensor.regraft_name
    if not dispatched:
        share_version(alias, local_part(tensor))
    return alias  # type: ignore[no-any-return]


def assign(tensor: ShardedTensor, value: torch.Tensor) -> None:
    """`tensor.data = value`. As in PyTorch, what aliased the tensor keeps the old values."""
    if isinstance(value, DTensor) and private.are_placed_alike(tensor, value):
        new: DTensor = value
    else:
        plain = call_on_copies(torch.Tensor.clone, [value.detach()], {}, plain=True)
        # A tensor of another shape is a new one, and starts from the first rank's values.
        same = plain.shape == tensor.shape and not tensor.is_meta
        before = unsharded(tensor.detach(), label(tensor)).to(plain) if same else None
        new = distribute(agreed(tensor, label(tensor), plain, before), tensor)
    rebind(tensor, new)


def rebind(tensor: ShardedTensor, new: DTensor) -> None:
    """The object stays the same, as an optimizer or another module may hold it."""
    if local_part(new) is not local_part(tensor):
        private.take_data(tensor, new)
        share_version(tensor, local_part(tensor))
        tensor.regraft_assignments += 1
