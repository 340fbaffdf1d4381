"""Serves what took hold of a parameter before it was sharded, such as a list or a closure."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from regraft._compat import private
from regraft._compat.functions import Function, map_tensors
from regraft._support.errors import Error


class ReplacedParameter(nn.Parameter):
    """It holds no values. Whatever is done with it is done with its successor."""

    regraft_successor: nn.Parameter

    @classmethod
    def __torch_function__(
        cls, function: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _call_on_successors(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'Parameter' object has no attribute '{name}'")
        return getattr(vars(self)["regraft_successor"], name)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.regraft_successor)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.regraft_successor, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.regraft_successor.__reduce_ex__(protocol)


private.never_a_frame(ReplacedParameter.__torch_function__)


@torch.compiler.disable
def _call_on_successors(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if private.is_tracing():  # Dynamo looks at the object itself
        with private.as_plain_tensors():
            return function(*args, **kwargs)
    args, kwargs = map_tensors(successor, (args, kwargs))
    if function.__name__ in ("__get__", "__set__"):
        access: Any = getattr if function.__name__ == "__get__" else setattr
        return access(args[0], function.__self__.__name__, *args[1:])  # type: ignore[attr-defined]
    return function(*args, **kwargs)


def successor(tensor: Any) -> Any:
    return tensor.regraft_successor if isinstance(tensor, ReplacedParameter) else tensor


def forward_to(new: nn.Parameter, old: nn.Parameter, name: str) -> None:
    if old.grad is not None and not old.is_meta:
        new.grad, old.grad = old.grad.to(new.device), None
    old.data = old.new_zeros(()).expand(old.shape)
    if old.requires_grad:
        old.register_hook(functools.partial(_refuse_gradient, name))
    old.__class__ = ReplacedParameter
    vars(old)["regraft_successor"] = new


def _refuse_gradient(name: str, gradient: torch.Tensor) -> NoReturn:
    raise Error(
        f"backward came to {name} as it was before regraft.compile, by a forward pass from that "
        "time or by an autograd Function that was given the old object: run forward again, and "
        "take the parameter from its module"
    )
