"""Finds tensors that are two objects over the same memory."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch.distributed.tensor import DTensor

from regraft._compat import private

Key = TypeVar("Key")

_REMEMBERED_PAIRS = 4096


class _Place(NamedTuple):
    """In bytes of its storage."""

    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Place":
        strides = tuple(step * tensor.itemsize for step in tensor.stride())
        start = int(tensor.storage_offset()) * tensor.itemsize
        return _Place(start, start + spanned_bytes(tensor), tuple(tensor.shape), strides)


def spanned_bytes(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last. It must have one."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def overlapping(tensors: Mapping[Key, torch.Tensor]) -> Iterator[tuple[Key, Key]]:
    """The keys of plain ones that have an element in common."""
    for group in _by_storage(tensors.items()).values():
        yield from _meeting(group)


def writes_alias(inputs: Sequence[object], written: Collection[int]) -> bool:
    """Whether an input at one of those positions has an element in common with another."""
    shared = (group for group in _by_storage(enumerate(inputs)).values() if len(group) > 1)
    groups = (group for group in shared if any(position in written for position in group))
    return any(a in written or b in written for group in groups for a, b in _meeting(group))


def _by_storage(given: Iterable[tuple[Key, object]]) -> dict[int, dict[Key, torch.Tensor]]:
    groups: dict[int, dict[Key, torch.Tensor]] = defaultdict(dict)
    for key, tensor in given:
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, DTensor):
            continue
        if not tensor.is_meta and tensor.numel():
            groups[private.storage_id(tensor)][key] = tensor
    return groups


def _meeting(group: Mapping[Key, torch.Tensor]) -> Iterator[tuple[Key, Key]]:
    places = sorted(((_Place.of(t), key) for key, t in group.items()), key=lambda p: p[0].start)
    for i, (place, first) in enumerate(places):
        for other, second in (places[j] for j in range(i + 1, len(places))):
            if other.start >= place.end:
                break
            if _meet(place, other):
                yield first, second


@functools.lru_cache(_REMEMBERED_PAIRS)
def _meet(first: _Place, second: _Place) -> bool:
    marks = torch.zeros(max(first.end, second.end) - first.start, dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.strides).fill_(True)
    return bool(marks.as_strided(second.shape, second.strides, second.start - first.start).any())
