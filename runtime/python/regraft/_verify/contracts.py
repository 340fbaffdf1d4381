"""The shapes that some of ATen's kernels count on, and do not check.

Given others, such a kernel reads beyond its operands or passes over elements. No model makes that
call, so its result says nothing about a rule.
"""

from collections.abc import Mapping
from typing import Any

import torch

_PER_CHANNEL = {
    *("weight", "bias", "running_mean", "running_var"),
    *("save_mean", "save_var", "save_invstd", "mean", "invstd"),
}
_BACKWARD_OF_THE_SAME_SHAPE = ("softmax", "batch_norm", "layer_norm", "group_norm", "rms_norm")


def required_shape(op: str, name: str, earlier: Mapping[str, Any]) -> list[int] | None:
    """Of the tensor argument `name`, given the arguments before it. None if the kernel checks."""
    if not op.startswith("aten."):
        return None
    shapes = {key: list(t.shape) for key, t in earlier.items() if isinstance(t, torch.Tensor)}
    whole = shapes.get("input")
    if "backward" in op and any(family in op for family in _BACKWARD_OF_THE_SAME_SHAPE):
        if name in ("input", "output"):
            return shapes.get("grad_out", shapes.get("grad_output"))
        if name in ("mean", "rstd") and whole is not None and "normalized_shape" in earlier:
            kept = whole[: len(whole) - len(earlier["normalized_shape"])]
            return kept + [1] * (len(whole) - len(kept))
    if ("batch_norm" in op or "instance_norm" in op) and name in _PER_CHANNEL and whole is not None:
        return whole[1:2]
    return None
