"""A traced graph, with all that is needed to rewrite it and to call it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from regraft._compat import aot
from regraft._fx.deferral import Recipe
from regraft._fx.origins import Origins
from regraft._fx.tangents import Tangents
from regraft._fx.writer import Source, Types


@dataclass(frozen=True)
class Names:
    """What the model calls the things in one graph."""

    parameters: Mapping[int, str]
    """By position among the graph's inputs, in the model's own order."""
    origins: Origins
    inputs: Sequence[str]
    frozen: Collection[str]
    lasting: Collection[int] = ()
    """The positions of the inputs that belong to the model and do not learn, such as buffers."""


@dataclass
class Step:
    """Its positions are among the arguments of Dynamo's graph."""

    name: str
    source: Source
    """The graph, with those nested in it."""
    types: Types = field(default_factory=Types)
    sources: list[int] = field(default_factory=list)
    """For each input of forward, its position. The constants come after the arguments."""
    constants: list[torch.Tensor] = field(default_factory=list)
    """Those too large to stand in the graph."""
    epilogue: aot.Epilogue = field(default_factory=aot.Epilogue)
    recipes: Sequence[Recipe] = ()
    differentiable: Sequence[int] = ()
    """For each tangent, which of forward's outputs it belongs to."""
    tangent_orders: Sequence[Sequence[int]] = ()
    gradients: list[int] = field(default_factory=list)
    """For each `grad` line, the position of its target."""
    gradient_sources: Sequence[Tangents] = ()
    origins: dict[object, Node] = field(default_factory=dict)
    """At the forward stage, the traced node behind each `id` tag."""
