"""Ranks that share the work on one batch must have the same inputs and draw the same numbers.

What the host knows is compared before forward. The tensors' contents are summed up on their device,
and compared after it, so that the host never waits for the device to catch up.
"""

import dataclasses
import functools
import numbers
import pickle
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from regraft._distributed.collective_checker import CollectiveFingerprint, Figures, differing_groups
from regraft._distributed.mesh_info import MeshInfo
from regraft._support.errors import Error

_START = CollectiveFingerprint("the comparison of batches")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ODD = -0x61C8864680B583EB  # 2**64 over the golden ratio
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class SharedBatch:
    def __init__(self, mesh_info: MeshInfo, ranks: tuple[int, ...]) -> None:
        self._mesh_info, self._ranks = mesh_info, ranks
        self._has_agreed = False

    def begin(self, model: nn.Module, arguments: object) -> Callable[[], int]:
        """Each rank takes its group's first generators. Gives what reads the checksum."""
        mesh_info, leaves = self._mesh_info, list(_leaves(arguments))
        contents = checksum([x for x in leaves if isinstance(x, torch.Tensor)], mesh_info.device)
        held = [value for module in model.modules() for value in vars(module).values()]
        sources = list(_sources_of_draws(mesh_info.device, [*leaves, *held]))
        form = zlib.crc32(ascii([len(sources), *map(_known_on_the_host, leaves)]).encode())
        states = [source.read() for source in sources]
        drawn = zlib.crc32(
            pickle.dumps([np.asarray(s) if torch.is_tensor(s) else s for s in states])
        )
        figures = mesh_info.checker.post(_START, [min(self._ranks), form, drawn]).by_rank()
        if differing_groups(figures[:, :2]):
            self._refuse(form)
        if not self._has_agreed:  # a sampler that is wrong is wrong from the start
            self.compare(_START, contents())
        if differing_groups(figures):
            offers = mesh_info.checker.collect("the sharing of generators", (self._ranks, states))
            first = dict(reversed(offers))[self._ranks]
            for source, state in zip(sources, first, strict=True):
                source.write(state)
        return contents

    def compare(self, fingerprint: CollectiveFingerprint, digest: int, *others: float) -> Figures:
        """Announces `fingerprint` with the numbers, which it gives by rank. Raises on all ranks
        if a group's digests differ."""
        said = [min(self._ranks), digest, *others]
        figures = self._mesh_info.checker.post(fingerprint, said).by_rank()
        self._has_agreed = not differing_groups(figures[:, :2])
        if not self._has_agreed:
            self._refuse(digest)
        return figures[:, 2:]

    def _refuse(self, digest: int) -> None:
        everyone = self._mesh_info.checker.collect("the report on batches", (self._ranks, digest))
        ranks = next(ranks for ranks, theirs in everyone if theirs != dict(everyone)[ranks])
        raise Error(
            f"the ranks {', '.join(map(str, ranks))} split the work on one batch, but were "
            "given different inputs: choose the data by the rank along the mesh's other axes"
        )


class _Source(NamedTuple):
    """A generator's state."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


def _sources_of_draws(device: str, candidates: Iterable[Any]) -> Iterator[_Source]:
    """The global generators, and those among the candidates."""
    yield _Source(torch.get_rng_state, torch.set_rng_state)
    if device == "cuda":
        yield _Source(torch.cuda.get_rng_state, torch.cuda.set_rng_state)
    yield _Source(random.getstate, random.setstate)
    yield _Source(np.random.get_state, np.random.set_state)
    for own in (candidate for candidate in candidates if isinstance(candidate, _GENERATORS)):
        if isinstance(own, random.SystemRandom):
            raise Error(
                "ranks that split the work on one batch must draw the same numbers, and a "
                "random.SystemRandom cannot be shared: use a random.Random"
            )
        if isinstance(own, random.Random):
            yield _Source(own.getstate, own.setstate)
        elif isinstance(own, np.random.Generator):
            state = own.bit_generator, "state"
            yield _Source(functools.partial(getattr, *state), functools.partial(setattr, *state))
        else:
            yield _Source(own.get_state, own.set_state)


def _leaves(value: object, opens_objects: bool = True) -> Iterator[object]:
    """Of an object of the user's own class, only the arrays that it holds itself count. The rest
    may well be this rank's own affair."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, opens_objects)
        return
    yield value
    if opens_objects and not isinstance(value, torch.Tensor | nn.Module | type):
        inside = _leaves(getattr(value, "__dict__", {}), opens_objects=False)
        yield from (x for x in inside if isinstance(x, torch.Tensor | np.ndarray))


def _known_on_the_host(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.shape
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.dtype, leaf.shape, zlib.crc32(leaf.tobytes())
    return leaf if isinstance(leaf, numbers.Number | np.generic | str | bytes) else None


def checksum(tensors: list[torch.Tensor], device: str) -> Callable[[], int]:
    """Of 48 bits. Each word is scrambled with its position, so that order counts."""
    total = torch.zeros((), dtype=torch.int64, device=device)
    for tensor in tensors:
        flat = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous().view(-1)
        words = flat.view(_INTEGERS.get(flat.itemsize, torch.int64))
        mixed = torch.arange(len(words), device=words.device).mul_(_ODD).add_(words).mul_(_ODD)
        total = total * _ODD + mixed.bitwise_xor_(mixed >> 29).mul_(_ODD).sum()
    on_host, arrived = total.to("cpu", non_blocking=True), torch.get_device_module(device).Event()
    arrived.record()

    def read() -> int:
        arrived.synchronize()
        return (int(on_host) >> 16) % 2**48

    return read
