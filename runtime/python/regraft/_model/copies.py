"""Whole, plain copies of sharded tensors, through which writes still reach the ranks' parts."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from regraft._compat import private
from regraft._compat.functions import (
    Function,
    Kind,
    ignores_gradients,
    map_tensors,
    tensors_in,
    traits_of,
    written,
)
from regraft._distributed.placement import (
    label,
    laid_out,
    local_part,
    own_part,
    place,
    stamp,
    unusual_strides,
)
from regraft._distributed.unshard import Gather, gathered, reshard, unsharded
from regraft._distributed.writes import agreed
from regraft._support.errors import Error

Ways = Callable[[str, torch.Tensor], Gather | None]
"""Gives how the rules gather a parameter."""


class Copy:
    """A plain, whole copy of a stored tensor, in `dtype` if there is one."""

    def __init__(
        self,
        stored: torch.Tensor,
        name: str,
        dtype: torch.dtype | None = None,
        ways: Ways | None = None,
    ) -> None:
        self.stored, self._name, self._dtype, self._ways = stored, name, dtype, ways
        self._gather()

    def _gather(self) -> None:
        with private.as_plain_tensors():
            way = self._ways and self._ways(self._name, self.stored)
            whole = gathered(self.stored, self._name, way).to(dtype=self._dtype)
            self.unsharded = laid_out(whole, unusual_strides(self.stored))
            self._state = stamp(self.stored), self.stored.requires_grad

    def current(self) -> torch.Tensor:
        """Gathers again after a write that did not go through this copy."""
        (assignments, version), trained = self._state
        now = stamp(self.stored)
        if now[0] != assignments or self.stored.requires_grad != trained:
            with torch.enable_grad():
                self._gather()
        elif now[1] != version:
            if not private.shares_storage(self.unsharded, local_part(self.stored)):
                self.unsharded.detach().copy_(unsharded(self.stored.detach(), self._name))
            self._state = now, trained
        return self.unsharded

    def hand_out(self) -> torch.Tensor:
        """What stands for the stored tensor itself, as a module's attribute does in forward."""
        with private.as_plain_tensors():
            with torch.enable_grad(), private.outside_transforms():
                handle = self.current().as_subclass(UnshardedTensor)
            vars(handle).update(regraft_copy=self, regraft_is_view=False, _is_param=True)
            return handle

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and private.shares_storage(tensor, self.unsharded)

    @contextlib.contextmanager
    def writing(self, drawn: bool) -> Iterator[None]:
        """Stores what the block writes to the copy. Of random values, the first rank's count."""
        stored, name = self.stored, self._name
        if self.unsharded.dtype != stored.dtype:
            raise Error(
                f"forward writes {name}, which it has in {self.unsharded.dtype}, so the write "
                "would lose its precision: change it between steps, or leave out param_dtype"
            )
        before, history = self.unsharded.detach().clone(), self.unsharded.grad_fn
        try:
            yield
            after = self.unsharded.data
            if after.shape != before.shape:
                raise Error(f"the shape of {name} cannot change in place: assign its .data")
            if isinstance(stored, DTensor):
                after.copy_(agreed(stored, name, after, None if drawn else before))
            if self.unsharded.grad_fn is not history:  # which PyTorch refuses for a parameter
                stored.copy_(reshard(self.unsharded, stored, name))
            elif after.is_meta or not torch.equal(after, before):
                local_part(stored).detach().copy_(own_part(after, stored))
        except BaseException:
            self.unsharded.data.copy_(before)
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
        noted = {} if name.startswith(("_dynamo", "regraft_")) else vars(stored_for(self))
        if name not in noted:
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        return noted[name]

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_dynamo") or hasattr(torch.Tensor, name)
        object.__setattr__(self if own else stored_for(self), name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


private.never_a_frame(UnshardedTensor.__torch_function__)

_OF_THE_STORED = ("requires_grad", "grad", "register_hook", "register_post_accumulate_grad_hook")


@torch.compiler.disable
def _call_unsharded(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, kind, _ = traits_of(function)
    first = args[0] if args else None
    if isinstance(first, UnshardedTensor) and not (first.regraft_is_view or private.is_tracing()):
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
    with private.as_plain_tensors():
        if kind is Kind.METADATA or private.is_tracing():
            return describe(function, args, kwargs)
        with torch.no_grad() if ignores_gradients(function) else contextlib.nullcontext():
            return call_on_copies(function, args, kwargs)


def stored_for(tensor: torch.Tensor) -> torch.Tensor:
    """The parameter that forward was handed this for, or else the tensor itself."""
    stands_for_one = isinstance(tensor, UnshardedTensor) and not tensor.regraft_is_view
    return tensor.regraft_copy.stored if stands_for_one else tensor  # type: ignore[attr-defined]


def call_on_copies(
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
        if isinstance(result, dist.Work):  # a collective has yet to write
            result.wait()
    if isinstance(result, np.ndarray):  # through which a write could not be followed
        result.flags.writeable = result.flags.owndata
    originals = {id(given[key]): tensor for key, tensor in operands.items()}
    placed = all(_is_ours(tensor) for tensor in operands.values())
    placed = placed and not (plain or dispatched or private.in_custom_function())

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
            return place(
                type(like), tensor, like.device_mesh, [Replicate()] * like.device_mesh.ndim
            )
        return tensor

    return map_tensors(returned, result)


def _copy_of(tensor: torch.Tensor) -> Copy | None:
    if isinstance(tensor, UnshardedTensor):
        return tensor.regraft_copy
    if not _is_ours(tensor):
        return None
    if private.in_custom_function():
        expect_plain_gradient(tensor)
    return Copy(tensor, label(tensor))


def _operand(tensor: torch.Tensor, whole_copy: Copy | None) -> torch.Tensor:
    if whole_copy is None:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    current = whole_copy.current()
    return tensor if isinstance(tensor, UnshardedTensor) and tensor.regraft_is_view else current


def _is_ours(tensor: torch.Tensor) -> bool:
    """Whether it is a `ShardedTensor`. Any other DTensor may be placed in any way."""
    return isinstance(tensor, DTensor) and hasattr(type(tensor), "regraft_name")


def describe(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For a function that reads no element. Autograd is asked for the parameters themselves."""
    if function in (torch.autograd.grad, torch.autograd.backward):
        args, kwargs = map_tensors(stored_for, args), map_tensors(stored_for, kwargs)
    return function(*args, **kwargs)


def expect_plain_gradient(tensor: Any) -> None:
    """Below autograd, a gather has no backward that would average the gradient."""
    if not _is_ours(tensor) or tensor.regraft_averages:
        return
    if tensor.is_leaf and tensor.requires_grad:
        owner, tensor.regraft_averages = weakref.ref(tensor), True

        @private.never_compiled
        def average(gradient: torch.Tensor | None) -> torch.Tensor | None:
            if gradient is None or isinstance(gradient, DTensor):
                return None
            return reshard(gradient, owner(), label(owner()))  # type: ignore[arg-type]

        private.add_own_hook(tensor, average)
