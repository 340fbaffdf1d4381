"""A mesh's axes, and the groups of them that collectives and layout tags name."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch

from regraft._engine import spell
from regraft._runtime import spanned_axes
from regraft._support.errors import Error

NAMES = ("dp_replicate", "dp_shard", "ep", "sp", "tp", "pp")


class Axes(NamedTuple):
    names: tuple[str, ...]
    sizes: tuple[int, ...]

    @classmethod
    def unnamed(cls, *sizes: int) -> Self:
        return cls(("replicate", "shard")[-len(sizes) :], sizes)

    def option(self) -> str:
        """The value of the option `mesh`."""
        pairs = zip(self.names, self.sizes, strict=True)
        return ",".join(f"{name}:{size}" for name, size in pairs if name in NAMES)

    def span(self, group: str) -> tuple[str, ...]:
        return tuple(spanned_axes(self.names, group))

    def outside(self, group: str, within: str = "all") -> str:
        """The group of the other axes."""
        others = tuple(name for name in self.span(within) if name not in self.span(group))
        return "all" if others == self.names else ",".join(others)

    def size(self, group: str = "all") -> int:
        return math.prod(self.sizes[self.names.index(name)] for name in self.span(group))

    def arranged(self, ranks: torch.Tensor, *groups: str) -> torch.Tensor:
        """With one dimension for each group. Together they span each axis once."""
        order = [self.names.index(name) for group in groups for name in self.span(group)]
        return ranks.reshape(self.sizes).permute(order).reshape(list(map(self.size, groups)))

    def members(self, ranks: torch.Tensor, rank: int, group: str) -> list[int]:
        """Those that differ from `rank` only along the group's axes."""
        rows = self.arranged(ranks, self.outside(group), group).tolist()
        return next(row for row in rows if rank in row)


class Groups(NamedTuple):
    """What a parameter's tags say."""

    data: str
    """Its ranks have the same part of a split weight."""
    shard: str
    batch: str
    """Its ranks share the work on one batch."""

    @property
    def stages(self) -> str:
        """The axis of the pipeline, if there is one."""
        return "pp" if "pp" in self.batch.split(",") else ""

    @classmethod
    def of(cls, tags: Mapping[str, Any]) -> Self:
        shard = tags.get("shard_group", tags.get("group", "shard"))
        batch = tags.get("batch_group", "model" if isinstance(tags.get("mesh"), list) else "")
        made = cls(tags.get("group", "all"), shard, batch)
        if not all(isinstance(group, str) for group in made):
            raise Error(f"a tag that names a group is a string, unlike one of {spell(made)}")
        return made


def mesh_of(tags: Mapping[str, Any]) -> Axes | None:
    """The one that a parameter's tags record."""
    match tags.get("mesh"):
        case None:
            return None
        case [int(replicas), int(ranks)] if min(replicas, ranks) > 0:
            return Axes.unnamed(replicas, ranks)
        case str(text):
            pairs = [axis.strip().partition(":") for axis in text.split(",")]
            sizes = {
                name: int(size) for name, _, size in pairs if name in NAMES and size.isdecimal()
            }
            if len(sizes) == len(pairs) and min(sizes.values()) > 0:
                return Axes(tuple(sizes), tuple(sizes.values()))
    raise Error(f"the tag mesh is two numbers of ranks, or named axes, not {spell(tags['mesh'])}")
