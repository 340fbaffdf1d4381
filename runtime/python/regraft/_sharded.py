"""Tensors that are spread over the ranks and behave as whole ones.

A `ShardedTensor` is a DTensor, so checkpoints and optimizers take it. What can be done on each
rank's own part is done there. Any other call gathers its operands, runs on those plain copies, and
stores what it has written to them. A view of such a copy is an `UnshardedTensor`, through which
later writes still reach the ranks' parts.
"""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from regraft import _on_parts, _private
from regraft._errors import Error
from regraft._functions import (
    Function,
    Kind,
    ignores_gradients,
    map_tensors,
    tensors_in,
    traits_of,
    written,
)
from regraft._placement import (
    fitting,
    is_partial,
    is_spread,
    local_part,
    own_part,
    part_to_keep,
    share_writes,
)
from regraft._whole import reshard, whole
from regraft._writes import agreed


class ShardedTensor(DTensor):
    regraft_name: str | None = None
    """A parameter's, which its aliases and its gradient tell too."""
    regraft_assignments = 0
    regraft_averages = False

    @classmethod
    @_private.never_compiled
    def __torch_function__(
        cls, function: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with _private.as_plain_tensors():
            if traits_of(function).kind is Kind.METADATA:
                return _describe(function, args, kwargs or {})
            if ignores_gradients(function):
                with torch.no_grad():
                    return _call(function, args, kwargs or {})
            return _call(function, args, kwargs or {})

    @classmethod
    @_private.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Calls from C++ come here, such as those of autograd and of `torch.func`."""
        with _private.as_plain_tensors(), torch.no_grad():
            for tensor in tensors_in(args):
                _expect_plain_gradient(tensor)
            return _call(function, args, kwargs or {}, dispatched=True)

    __tensor_unflatten__ = staticmethod(_private.traced_dtensor)  # type: ignore[assignment]

    @property  # type: ignore[misc]
    @_private.never_compiled
    def grad(self) -> torch.Tensor | None:
        with _private.as_plain_tensors():
            gradient = super().grad
        if type(gradient) is DTensor:
            gradient.__class__ = ShardedTensor
        return gradient

    @grad.setter
    @_private.never_compiled
    def grad(self, gradient: torch.Tensor | None) -> None:
        """A plain gradient is this rank's own, so it is averaged."""
        if isinstance(gradient, torch.Tensor) and not isinstance(gradient, DTensor):
            if gradient.shape != self.shape:
                raise RuntimeError(f"the gradient of {label(self)} has another size than it")
            gradient = reshard(gradient.detach(), self, label(self))
        with _private.as_plain_tensors():
            torch.Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @_private.never_compiled
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        """Its gradient is averaged over the ranks, unless `grad_placements` says otherwise."""
        if grad_placements is None or all(p == Partial("avg") for p in grad_placements):
            return whole(self, label(self))
        return super().full_tensor(grad_placements=grad_placements)

    def register_hook(self, hook: Callable[[torch.Tensor], Any]) -> Any:
        def given_one(gradient: torch.Tensor | None) -> Any:
            """A compiled graph passes None for a weight that the loss does not depend on."""
            if type(gradient) is DTensor:
                gradient.__class__ = ShardedTensor
            return None if gradient is None else hook(gradient)

        return super().register_hook(given_one)

    def __repr__(self) -> str:  # type: ignore[override]
        """It never communicates."""
        return super().__repr__() if _needs_others(self) else repr(local_part(self))

    def __format__(self, spec: str) -> str:
        return format(repr(self) if _needs_others(self) else local_part(self), spec)

    @_private.never_compiled
    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        part = local_part(self).detach()
        made = _private.placed_like(self, part_to_keep(part, self))
        share_writes(made, local_part(made))
        vars(made).update(copy.deepcopy(users_attributes(self), memo))
        made.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return made.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved whole, as a plain tensor."""
        plain = whole(self.detach(), label(self)).requires_grad_(self.requires_grad)
        saved = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        return saved.__reduce_ex__(protocol)


_private.allow_foreach(ShardedTensor)


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if not key.startswith("regraft_")}


def label(tensor: torch.Tensor) -> str:
    return getattr(tensor, "regraft_name", None) or f"a tensor of the shape {list(tensor.shape)}"


def stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """It changes with every write, also one through `.data` or by a fused optimizer."""
    part = local_part(tensor)
    version = 0 if part.is_inference() else _private.version(part)
    return getattr(tensor, "regraft_assignments", 0), version


def distribute(value: torch.Tensor, like: DTensor) -> ShardedTensor:
    """Of a whole value that all ranks have, placed like the other as far as its shape allows."""
    placements = fitting(like.placements, value.shape, like.device_mesh)
    return place(value, like.device_mesh, placements)


def place(value: torch.Tensor, mesh: Any, placements: Sequence[Placement]) -> ShardedTensor:
    """A replicated tensor keeps its storage."""
    with _private.as_plain_tensors():
        made = _private.new_dtensor(ShardedTensor, value.detach(), mesh, placements, value.shape)
        part = own_part(value.detach(), made)
        part = part_to_keep(part, made) if is_spread(made) else part.contiguous().detach()
        made = _private.placed_like(made, part)
    share_writes(made, part)
    return made  # type: ignore[return-value]


def _needs_others(tensor: DTensor) -> bool:
    return is_spread(tensor) or is_partial(tensor)


def _describe(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function in (torch.autograd.grad, torch.autograd.backward):
        args, kwargs = map_tensors(_stored, args), map_tensors(_stored, kwargs)
        return map_tensors(_as_sharded, function(*args, **kwargs))
    return function(*args, **kwargs)


def _as_sharded(tensor: torch.Tensor) -> torch.Tensor:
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
    if name.startswith("new_empty") and _has_its_shape(args) and not _private.in_custom_function():
        # So autograd makes room for a gradient, and an asynchronous checkpoint for its copy.
        options = {key: kwargs[key] for key in ("dtype", "device") if key in kwargs}
        return _call(torch.empty_like, [first], options, dispatched)
    if kind is Kind.FACTORY and isinstance(first, DTensor):
        return function(local_part(first), *args[1:], **kwargs)
    if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], DTensor):
        args = [first, local_part(args[1]).new_empty(()), *args[2:]]
    if kind in (Kind.ELEMENTWISE, Kind.REDUCTION):
        on_parts = _on_parts.elementwise if kind is Kind.ELEMENTWISE else _on_parts.reduction
        if dispatched or not _is_in_autograd(name, args, kwargs):
            result = on_parts(function, args, kwargs)
            if result is not NotImplemented:
                return result if result is first else map_tensors(_as_sharded, result)
        if isinstance(first, list | tuple) and len(first) > 1:
            return _call_for_each(function, args, kwargs, dispatched)
    return _call_on_copies(function, args, kwargs, dispatched)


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
        return _private.in_custom_function()
    if name.endswith("_like"):
        return bool(kwargs.get("requires_grad"))
    return any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))


def _alias(tensor: ShardedTensor, dispatched: bool) -> torch.Tensor:
    alias: Any = _private.placed_like(tensor, local_part(tensor))
    alias.regraft_name = tensor.regraft_name
    if not dispatched:
        share_writes(alias, local_part(tensor))
    return alias  # type: ignore[no-any-return]


def assign(tensor: ShardedTensor, value: torch.Tensor) -> None:
    """`tensor.data = value`. As in PyTorch, what aliased the tensor keeps the old values."""
    if isinstance(value, DTensor) and _private.are_placed_alike(tensor, value):
        new: DTensor = value
    else:
        plain = _call_on_copies(torch.Tensor.clone, [value.detach()], {}, plain=True)
        # A tensor of another shape is a new one, and starts from the first rank's values.
        same = plain.shape == tensor.shape and not tensor.is_meta
        before = whole(tensor.detach(), label(tensor)).to(plain) if same else None
        new = distribute(agreed(tensor, label(tensor), plain, before), tensor)
    rebind(tensor, new)


def rebind(tensor: ShardedTensor, new: DTensor) -> None:
    """The object stays the same, as an optimizer or another module may hold it."""
    if local_part(new) is not local_part(tensor):
        _private.take_data(tensor, new)
        share_writes(tensor, local_part(tensor))
        tensor.regraft_assignments += 1


def _expect_plain_gradient(tensor: torch.Tensor) -> None:
    """Below autograd, a gather has no backward that would average the gradient."""
    if not isinstance(tensor, ShardedTensor) or tensor.regraft_averages:
        return
    if tensor.is_leaf and tensor.requires_grad:
        owner, tensor.regraft_averages = weakref.ref(tensor), True

        @_private.never_compiled
        def average(gradient: torch.Tensor | None) -> torch.Tensor | None:
            if gradient is None or isinstance(gradient, DTensor):
                return None
            return reshard(gradient, owner(), label(owner()))  # type: ignore[arg-type]

        _private.add_own_hook(tensor, average)


class Copy:
    """A plain, whole copy of a stored tensor, in `dtype` if there is one."""

    def __init__(self, stored: torch.Tensor, name: str, dtype: torch.dtype | None = None) -> None:
        self.stored, self._name, self._dtype = stored, name, dtype
        self._gather()

    def _gather(self) -> None:
        with _private.as_plain_tensors():
            self.whole = whole(self.stored, self._name, self._dtype)
            self._state = stamp(self.stored), self.stored.requires_grad

    def current(self) -> torch.Tensor:
        """Gathers again after a write that did not go through this copy."""
        (assignments, version), trained = self._state
        now = stamp(self.stored)
        if now[0] != assignments or self.stored.requires_grad != trained:
            with torch.enable_grad():
                self._gather()
        elif now[1] != version:
            if not _private.shares_storage(self.whole, local_part(self.stored)):
                self.whole.detach().copy_(whole(self.stored.detach(), self._name))
            self._state = now, trained
        return self.whole

    def hand_out(self) -> torch.Tensor:
        """What stands for the stored tensor itself, as a module's attribute does in forward."""
        with _private.as_plain_tensors():
            with torch.enable_grad(), _private.outside_transforms():
                handle = self.current().as_subclass(UnshardedTensor)
            vars(handle).update(regraft_copy=self, regraft_is_view=False)
            return handle

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and _private.shares_storage(tensor, self.whole)

    @contextlib.contextmanager
    def writing(self, drawn: bool) -> Iterator[None]:
        """Stores what the block writes to the copy. Of random values, the first rank's count."""
        stored, name = self.stored, self._name
        if self.whole.dtype != stored.dtype:
            raise Error(
                f"forward writes {name}, which it has in {self.whole.dtype}, so the write would "
                "lose its precision: change it between steps, or leave out param_dtype"
            )
        before, history = self.whole.detach().clone(), self.whole.grad_fn
        try:
            yield
            after = self.whole.data
            if after.shape != before.shape:
                raise Error(f"the shape of {name} cannot change in place: assign its .data")
            if isinstance(stored, DTensor):
                after.copy_(agreed(stored, name, after, None if drawn else before))
            if self.whole.grad_fn is not history:  # which PyTorch refuses for a parameter
                stored.copy_(reshard(self.whole, stored, name))
            elif after.is_meta or not torch.equal(after, before):
                local_part(stored).detach().copy_(own_part(after, stored))
        except BaseException:
            self.whole.data.copy_(before)
            raise
        self._state = stamp(stored), stored.requires_grad


class UnshardedTensor(torch.Tensor):
    """A whole copy of a stored tensor, or a view of one. It is a plain tensor to all C++ code."""

    regraft_copy: Copy
    regraft_is_view: bool

    @classmethod
    def __torch_function__(
        cls, function: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _call_unsharded(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        """What the user has noted on the parameter."""
        noted = {} if name.startswith(("_", "regraft_")) else vars(_stored(self))
        if name not in noted:
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        return noted[name]

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_") or hasattr(torch.Tensor, name)
        object.__setattr__(self if own else _stored(self), name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


_private.never_a_frame(UnshardedTensor.__torch_function__)

_OF_THE_STORED = ("requires_grad", "grad", "register_hook", "register_post_accumulate_grad_hook")


@torch.compiler.disable
def _call_unsharded(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, kind, _ = traits_of(function)
    first = args[0] if args else None
    if isinstance(first, UnshardedTensor) and not (first.regraft_is_view or _private.is_tracing()):
        stored = first.regraft_copy.stored
        if function.__name__ == "__set__" and name in (*_OF_THE_STORED, "data"):
            setattr(stored, name, args[1])
            first.regraft_copy.current()
            return None
        if function.__name__ == "__get__" and name in _OF_THE_STORED:
            return getattr(stored, name)
        if name in _OF_THE_STORED and function is not torch.autograd.grad:
            result = getattr(stored, function.__name__)(*args[1:], **kwargs)
            first.regraft_copy.current()
            return first if result is stored else result
    with _private.as_plain_tensors():
        if kind is Kind.METADATA or _private.is_tracing():
            return _describe(function, args, kwargs)
        with torch.no_grad() if ignores_gradients(function) else contextlib.nullcontext():
            return _call_on_copies(function, args, kwargs)


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    stands_for_one = isinstance(tensor, UnshardedTensor) and not tensor.regraft_is_view
    return tensor.regraft_copy.stored if stands_for_one else tensor  # type: ignore[attr-defined]


def _call_on_copies(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dispatched: bool = False,
    plain: bool = False,
) -> Any:
    """A result that comes from DTensors alone is alike on all ranks, so it is a DTensor too."""
    operands = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
    copies = {key: found for key, tensor in operands.items() if (found := _copy_of(tensor))}
    given = {key: _operand(tensor, copies.get(key)) for key, tensor in operands.items()}
    drawn = traits_of(function).kind is Kind.DRAW
    targets = (id(target) for target in written(function, args, kwargs))
    with contextlib.ExitStack() as writes:
        for each in {copies[k]: k for k in targets if k in copies and copies[k].holds(given[k])}:
            writes.enter_context(each.writing(drawn))
        args, kwargs = map_tensors(lambda tensor: given[id(tensor)], (args, kwargs))
        result = function(*args, **kwargs)
    if isinstance(result, np.ndarray):  # through which a write could not be followed
        result.flags.writeable = result.flags.owndata
    originals = {id(given[key]): tensor for key, tensor in operands.items()}
    placed = all(isinstance(tensor, ShardedTensor) for tensor in operands.values())
    placed = placed and not (plain or dispatched or _private.in_custom_function())

    def returned(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in originals:
            return originals[id(tensor)]
        if type(tensor) is not torch.Tensor or dispatched:
            return tensor
        if viewed := next((each for each in copies.values() if each.holds(tensor)), None):
            tensor.__class__ = UnshardedTensor
            vars(tensor).update(regraft_copy=viewed, regraft_is_view=True)
        elif placed and not tensor.requires_grad and tensor.layout == torch.strided:
            like: Any = next(iter(operands.values()))
            tensor = agreed(like, "a random tensor", tensor, None) if drawn else tensor
            return place(tensor, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
        return tensor

    return map_tensors(returned, result)


def _copy_of(tensor: torch.Tensor) -> Copy | None:
    if isinstance(tensor, UnshardedTensor):
        return tensor.regraft_copy
    if not isinstance(tensor, ShardedTensor):
        return None
    if _private.in_custom_function():
        _expect_plain_gradient(tensor)
    return Copy(tensor, label(tensor))


def _operand(tensor: torch.Tensor, whole_copy: Copy | None) -> torch.Tensor:
    if whole_copy is None:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    current = whole_copy.current()
    return tensor if isinstance(tensor, UnshardedTensor) and tensor.regraft_is_view else current
