"""Tensors whose memory comes later, through PyTorch's private interfaces."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

_native = torch._C
without_dispatch_modes = _disable_current_modes


def hollow_like(like: torch.Tensor, device: torch.device, complaint: str) -> torch.Tensor:
    """Whatever reaches for its elements raises the complaint, until its `data` is assigned."""
    size = like.untyped_storage().nbytes()
    storage = _native._construct_storage_from_data_pointer(0, device, size)
    made = torch.empty(0, dtype=like.dtype, device=device)
    made.set_(storage, like.storage_offset(), like.shape, like.stride())
    _native._set_storage_data_ptr_access_error_msg(storage._cdata, complaint)
    return made


def keeps_graph() -> bool:
    """Whether the running backward pass retains the graph."""
    return bool(_native._autograd._get_current_graph_task_keep_graph())
