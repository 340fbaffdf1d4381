"""The inputs of `regraft run`: given by name, or else drawn from a seed.

A draw depends on the value's name and not on its position, so a graph and its rewritten form get
the same inputs. Parameters are the same on all ranks, and other inputs differ.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from regraft._compat.literals import from_word
from regraft._distributed.axes import Axes, Groups
from regraft._distributed.placement import pad, padded_rows
from regraft._engine import evaluate, spell
from regraft._ir.terms import Node, Size, TensorType, Value, Word
from regraft._support.errors import Error

_DEFAULT_SIZE = 4


def key_of(node: Node) -> str:
    return str(node.arguments[0]) if node.op == "param" else node.results[0].name


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A copy, which repeats the first element along a stride of 0."""
    repeated = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    laid_out = tensor.new_empty_strided(tensor.shape, strides)
    laid_out[repeated] = tensor[repeated]
    return laid_out


class Place(NamedTuple):
    rank: int
    axes: Axes
    batch_group: str

    @property
    def batch(self) -> int:
        """The first rank that has this one's."""
        return self._members(self.batch_group)[0]

    def among(self, group: str) -> tuple[int, int]:
        """Its number in the group, and the group's size."""
        return self._members(group).index(self.rank), self.axes.size(group)

    def _members(self, group: str) -> list[int]:
        return self.axes.members(torch.arange(self.axes.size()), self.rank, group)


class Inputs:
    def __init__(
        self,
        nodes: Sequence[Node],
        given: Mapping[str, torch.Tensor],
        sizes: Mapping[str, int],
        seed: int,
        place: Place,
        device: str = "cpu",
        filled: Mapping[str, float] | None = None,
    ) -> None:
        self._filled = filled or {}
        types = (value.type for node in nodes for value in node.results)
        self._device = device
        self._has_gpu = any(getattr(type, "device", "").startswith("cuda") for type in types)
        self._nodes = [node for node in nodes if node.op in ("param", "input")]
        self._seed, self._place = seed, place
        keys = [key_of(node) for node in self._nodes]
        known = {*keys, *(f"{key}/{other}" for key in keys for other in range(place.axes.size()))}
        if unknown := sorted(set(given) - known):
            raise Error(f"the graph has no input '{unknown[0]}'; its inputs are {', '.join(keys)}")
        found = {key: given.get(f"{key}/{place.batch}", given.get(key)) for key in keys}
        self._given = {key: tensor for key, tensor in found.items() if tensor is not None}
        self._sizes = defaultdict(lambda: _DEFAULT_SIZE, self._sizes_of_given() | dict(sizes))

    def of_phase(self, backward: bool) -> list[object]:
        return [self._value(node) for node in self._nodes if node.in_backward == backward]

    def _sizes_of_given(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for node in self._nodes:
            type, tensor = node.results[0].type, self._given.get(key_of(node))
            if tensor is not None and isinstance(type, TensorType):
                pairs = zip(type.shape, tensor.shape, strict=False)
                sizes |= {
                    s.text: n for s, n in pairs if isinstance(s, Size) and s.text.isidentifier()
                }
        return sizes

    def _value(self, node: Node) -> object:
        value = node.results[0]
        if isinstance(value.type, TensorType):
            return self._tensor(node, value.type)
        if key_of(node) in self._given:
            return self._given[key_of(node)].item()
        match value:
            case Value(type=Word("int", [size])):
                return evaluate(size, self._sizes)
            case Value(type=Word("int" | "float" | "bool" as kind)):
                return {"int": 1, "float": 1.0, "bool": True}[kind]
        raise Error(
            f"the runtime has no values of the type {spell(value.type)}, as %{value.name} is"
        )

    def _tensor(self, node: Node, type: TensorType) -> torch.Tensor:
        key, dtype = key_of(node), from_word(type.dtype)
        if type.device == "meta":
            raise Error(f"{key} is on the meta device, where nothing has values")
        shape = [evaluate(size, self._sizes) for size in type.shape]
        sharded = "rows" in node.tags
        if sharded:
            shape[0] = node.tags["rows"]
        if parts := node.tags.get("parts"):
            shape[node.tags["split"]] *= parts
        tensor = self._given[key].clone() if key in self._given else self._draw(node, shape, dtype)
        if key in self._filled:
            tensor.fill_(self._filled[key])
        if (tensor.dtype, list(tensor.shape)) != (dtype, shape):
            given = f"{tensor.dtype} {list(tensor.shape)}"
            raise Error(f"the given {key} is {given}, but the graph takes {dtype} {shape}")
        if type.device != "cpu" or not self._has_gpu:
            tensor = tensor.to(self._device)
        if parts:
            own = self._place.among(self._place.axes.outside(node.tags.get("group", "data")))[0]
            tensor = tensor.chunk(parts, node.tags["split"])[own].contiguous()
        if sharded:
            rank, ranks = self._place.among(Groups.of(node.tags).shard)
            share = padded_rows(len(tensor), ranks)
            return pad(tensor[rank * share : (rank + 1) * share].clone(), share)
        if not isinstance(type.strides, list):
            return tensor
        return with_strides(tensor, [evaluate(stride, self._sizes) for stride in type.strides])

    def _draw(self, node: Node, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        rank = "" if node.op == "param" else self._place.batch
        generator = torch.Generator().manual_seed(
            zlib.crc32(f"{self._seed} {key_of(node)} {rank}".encode())
        )
        if not dtype.is_floating_point and not dtype.is_complex:
            return torch.randint(2, shape, generator=generator).to(dtype)  # valid as any index
        scale = max(shape[-1], 1) ** -0.5 if node.op == "param" and len(shape) > 1 else 1
        return (torch.randn(shape, generator=generator) * scale).to(dtype)
