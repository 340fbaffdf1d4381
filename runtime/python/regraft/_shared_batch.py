"""Ranks that share the work on one batch must have the same inputs and draw the same numbers."""

import hashlib
from collections.abc import Iterator, Mapping

import torch

from regraft._errors import Error
from regraft._peers import Peers


def share_batch(peers: Peers, arguments: object) -> None:
    """Raises on all ranks if a group's inputs differ. Each takes its first rank's generators."""
    modules = [torch, *([torch.cuda] if peers.device == "cuda" else [])]
    states = [module.get_rng_state() for module in modules]
    own = peers.model_ranks, _digest(_tensors(arguments)), _digest(iter(states))
    everyone = peers.roll.collect("the comparison of batches", own)
    firsts = {ranks: digests for ranks, *digests in reversed(everyone)}
    for ranks, batch, _ in everyone:
        if batch != firsts[ranks][0]:
            raise Error(
                f"the ranks {', '.join(map(str, ranks))} split the work on one batch, but were "
                "given different inputs: choose the data by the rank in the mesh's first dimension"
            )
    if any(drawn != firsts[ranks][1] for ranks, _, drawn in everyone):
        offered = dict(
            reversed(peers.roll.collect("the sharing of generators", (peers.model_ranks, states)))
        )
        for module, state in zip(modules, offered[peers.model_ranks], strict=True):
            module.set_rng_state(state)


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _digest(tensors: Iterator[torch.Tensor]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for tensor in tensors:
        dense = (
            tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)
        )
        digest.update(f"{dense.dtype}{dense.shape}".encode())
        digest.update(dense.view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
