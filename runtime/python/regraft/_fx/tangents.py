"""What follows in backward when the loss does not depend on some of a graph's outputs.

Those outputs get tangents of zeros. One eager process would not run their part of
backward at all: a gradient that comes from them alone is None, and an infinity there harms nothing.
"""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule
from torch.fx import Node as FxNode

from regraft._fx.translate import outputs, placeholders
from regraft._fx.writer import is_contiguous

Tangents = frozenset[int]
"""By their positions among a graph's tangents."""

_NONE: Tangents = frozenset()


def _tangents_of(backward: GraphModule) -> list[FxNode]:
    return [node for node in placeholders(backward) if node.name.startswith("tangents")]


def orders_of_tangents(backward: GraphModule) -> list[Sequence[int]]:
    """Of each one's dimensions in memory, or none if it is contiguous."""
    examples = [node.meta["val"] for node in _tangents_of(backward)]
    return [() if is_contiguous(example) else example.dim_order() for example in examples]


def sources_of_gradients(backward: GraphModule) -> list[Tangents]:
    """For each input of forward that has one."""
    sources = {node: frozenset([i]) for i, node in enumerate(_tangents_of(backward))}
    for node in backward.graph.nodes:
        if node.op == "call_function" and not isinstance(node.meta.get("val"), torch.SymInt):
            sources[node] = _NONE.union(*(sources.get(n, _NONE) for n in node.all_input_nodes))
    return [sources.get(gradient, _NONE) for gradient in outputs(backward) if gradient is not None]
