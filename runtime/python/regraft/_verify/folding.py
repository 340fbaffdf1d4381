"""Arguments for the views around a product, as `linear` and `matmul` leave them in a step.

Those fold a batch of any rank into one dimension, multiply, and unfold it again. Sizes that are
drawn one by one would hardly ever do that.
"""

import math
from collections.abc import Collection, Sequence

import torch

_VIEWS = {"aten.view", "aten._unsafe_view", "aten.reshape"}
_KEPT = {"aten.mm": 1, "aten.addmm": 1, "aten.bmm": 2, "aten.baddbmm": 2}


def kept_dimensions(ops: Collection[str]) -> list[int]:
    """For each kind of product that may have such views, how many dimensions are not its batch."""
    return sorted({_KEPT[op] for op in ops if op in _KEPT}) if _VIEWS & set(ops) else []


def folded_sizes(op: str, seen: Sequence[torch.Tensor], kept: int) -> list[int] | None:
    """For a view of the last tensor so far."""
    shape = list(seen[-1].shape) if seen else []
    if op == "aten.expand":
        return shape
    if op not in _VIEWS or len(shape) <= kept:
        return None
    if len(shape) > kept + 1:
        return [math.prod(shape[:-kept]), *shape[-kept:]]
    batches = (list(tensor.shape[:-kept]) for tensor in reversed(seen))
    batch = next((b for b in batches if len(b) > 1 and math.prod(b) == shape[0]), shape[:1])
    return batch + shape[1:]
