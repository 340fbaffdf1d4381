"""A tensor's version, storage and class."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from regraft._compat.private.autograd import is_transformed

_aten = torch.library.Library("aten", "IMPL")
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
"""A context in which the `__torch_function__` of a tensor's class is passed over."""


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return id_of(torch.func.debug_unwrap(tensor).untyped_storage())


def id_of(storage: torch.UntypedStorage) -> int:
    """The address of its C++ object."""
    return int(storage._cdata)


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return storage_id(a) == storage_id(b)


def are_ordinary(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether they hold their elements, and nothing traces or transforms what is done to them."""
    if torch._C._len_torch_dispatch_stack() or is_transformed() or torch._C._get_tracing_state():
        return False
    return all(
        type(tensor) in (torch.Tensor, nn.Parameter)
        and not (tensor.is_meta or torch._is_functional_tensor(tensor))
        for tensor in tensors
    )


def before_assigning_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Of `tensor.data = data`, if either has a `__torch_dispatch__`. That is not called for it."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(tensor: torch.Tensor, data: torch.Tensor) -> Any:
        check(tensor, data)
        with as_plain_tensors():
            return op.decompose(tensor, data)

    _aten.impl(op, checked, "PythonTLSSnapshot")
