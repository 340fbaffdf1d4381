"""A DTensor's part and placement, past the checks of the public functions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from regraft._compat.private.tensors import as_plain_tensors


def stored_part(tensor: DTensor) -> torch.Tensor:
    """What `to_local` gives, with no part in autograd."""
    return tensor._local_tensor


def placed_like(tensor: DTensor, part: torch.Tensor) -> DTensor:
    """What `from_local` gives, in a twentieth of its time, and of the tensor's class."""
    return _placed(type(tensor), tensor._spec, part)


def placer(tensor: DTensor) -> Callable[[torch.Tensor], DTensor]:
    """`placed_like`, without keeping the tensor."""
    return functools.partial(_placed, type(tensor), tensor._spec)


def _placed(kind: Any, spec: Any, part: torch.Tensor) -> DTensor:
    if part.dtype != spec.tensor_meta.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=part.dtype))
    return kind.__new__(kind, part, spec, requires_grad=False)  # type: ignore[no-any-return]


def new_dtensor(
    kind: type,
    part: torch.Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
) -> DTensor:
    strides = torch.empty(shape, device="meta").stride() if shape else ()
    meta = TensorMeta(torch.Size(shape), strides, part.dtype)
    return _placed(kind, DTensorSpec(mesh, tuple(placements), meta), part)


def replicated_like(tensor: DTensor, value: torch.Tensor) -> DTensor:
    mesh = tensor.device_mesh
    return new_dtensor(type(tensor), value, mesh, [Replicate()] * mesh.ndim, value.shape)


def are_placed_alike(a: DTensor, b: DTensor) -> bool:
    """And have one shape."""
    x, y = a._spec, b._spec
    return x is y or (x.shape == y.shape and x.placements == y.placements and x.mesh == y.mesh)


def placing_of(tensor: DTensor) -> object:
    """It is equal for tensors of one shape, dtype and placement."""
    return tensor._spec


def take_data(tensor: DTensor, new: DTensor) -> None:
    """As `tensor.data = new`, which would leave a DTensor its old part."""
    with as_plain_tensors():
        made = placed_like(new, new._local_tensor)
        made.__class__ = type(tensor)
        if tensor.is_meta == new.is_meta:
            torch.Tensor.data.__set__(tensor, made)  # type: ignore[attr-defined]
        else:
            hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
            torch._C._swap_tensor_impl(tensor, made.requires_grad_(tensor.requires_grad))
            if tensor.requires_grad:
                tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks
    tensor._local_tensor, tensor._spec = new._local_tensor, new._spec
