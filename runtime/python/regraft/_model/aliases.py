"""Finds parameters that are two objects over the same memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch.distributed.tensor import DTensor

from regraft._compat import private


def overlapping(parameters: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    """The names of plain ones that have an element in common."""
    by_storage = defaultdict(list)
    for name, tensor in parameters.items():
        if not isinstance(tensor, DTensor) and not tensor.is_meta and tensor.numel():
            by_storage[private.storage_id(tensor)].append((*_extent(tensor), name))
    for extents in map(sorted, by_storage.values()):
        for i, (start, end, first) in enumerate(extents):
            for other_start, other_end, second in (extents[j] for j in range(i + 1, len(extents))):
                if other_start >= end:
                    break
                marks = torch.zeros(max(end, other_end) - start, dtype=torch.bool, device="cpu")
                _elements(marks, parameters[first], start).fill_(True)
                if _elements(marks, parameters[second], start).any():
                    yield first, second


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """In bytes of its storage."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + (last + 1) * tensor.itemsize


def _elements(marks: torch.Tensor, tensor: torch.Tensor, origin: int) -> torch.Tensor:
    strides = [step * tensor.itemsize for step in tensor.stride()]
    return marks.as_strided(tensor.shape, strides, _extent(tensor)[0] - origin)
