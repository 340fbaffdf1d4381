"""Ranks that share the work on one batch must have the same inputs and draw the same numbers.

Shapes and generators are compared before forward. The contents are summed up on their device, and
compared after it, so that the host never waits for the device to catch up.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping

import torch

from regraft._errors import Error
from regraft._peers import Peers
from regraft._roll_call import Intent, differing_groups

_START = Intent("the comparison of batches")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ODD = -0x61C8864680B583EB  # 2**64 over the golden ratio


class SharedBatch:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._has_agreed = False

    def begin(self, arguments: object) -> Callable[[], int]:
        """Each rank takes its group's first generators. Gives what reads the checksum."""
        peers, tensors = self._peers, list(_tensors(arguments))
        contents = _checksum(tensors, peers.device)
        form = zlib.crc32(str([(tensor.dtype, tensor.shape) for tensor in tensors]).encode())
        modules = [torch, *([torch.cuda] if peers.device == "cuda" else [])]
        states = [module.get_rng_state() for module in modules]
        drawn = zlib.crc32(torch.cat(states).numpy().data)
        figures = peers.roll.post(_START, [min(peers.model_ranks), form, drawn]).by_rank()
        if differing_groups(figures[:, :2]):
            self._refuse(form)
        if not self._has_agreed:  # a sampler that is wrong is wrong from the start
            self.compare(_START, contents())
        if differing_groups(figures):
            offers = peers.roll.collect("the sharing of generators", (peers.model_ranks, states))
            for module, state in zip(
                modules, dict(reversed(offers))[peers.model_ranks], strict=True
            ):
                module.set_rng_state(state)
        return contents

    def compare(self, intent: Intent, digest: int) -> None:
        """Announces the intent, and raises on all ranks if a group's digests differ."""
        figures = self._peers.roll.post(intent, [min(self._peers.model_ranks), digest]).by_rank()
        self._has_agreed = not differing_groups(figures)
        if not self._has_agreed:
            self._refuse(digest)

    def _refuse(self, digest: int) -> None:
        everyone = self._peers.roll.collect(
            "the report on batches", (self._peers.model_ranks, digest)
        )
        ranks = next(ranks for ranks, theirs in everyone if theirs != dict(everyone)[ranks])
        raise Error(
            f"the ranks {', '.join(map(str, ranks))} split the work on one batch, but were "
            "given different inputs: choose the data by the rank in the mesh's first dimension"
        )


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _checksum(tensors: list[torch.Tensor], device: str) -> Callable[[], int]:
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
