"""What follows in backward when the loss does not depend on some of a graph's outputs.

Those outputs get tangents of zeros. One eager process would not run their part of
backward at all: a gradient that comes from them alone is None, and an infinity there harms nothing.
"""

import itertools
from collections.abc import Sequence

from torch.fx import GraphModule

from regraft._compat import aot, private
from regraft._fx.calls import target_of
from regraft._fx.writer import GraphWriter
from regraft._ir.terms import TensorType, values_in

Tangents = frozenset[int]
"""By their positions among a graph's tangents."""

_NONE: Tangents = frozenset()


def orders_of_tangents(backward: GraphModule) -> list[Sequence[int]]:
    """Of each one's dimensions in memory, or none if it is contiguous."""
    examples = [node.meta["val"] for node in aot.tangents_of(backward)]
    return [() if private.is_known_contiguous(each) else each.dim_order() for each in examples]


def sources_of_gradients(writer: GraphWriter) -> list[Tangents]:
    """For each `grad` line."""
    sources: dict[str, Tangents] = {}
    found, tangents = [], itertools.count()
    for call, results, _ in itertools.dropwhile(lambda n: n[0].op != "backward", writer.nodes):
        operands = values_in([*call.arguments, *call.named.values()])
        own = _NONE.union(*(sources.get(operand.name, _NONE) for operand in operands))
        if call.op == "input":
            own = frozenset([next(tangents)])
        elif call.op == "grad":
            found.append(own)
        if private.is_custom_operator(op := target_of(call.op)):
            written = private.written_arguments(op, call.arguments, call.named)
            results = [*results, *values_in(written)]
        sources |= {value.name: own for value in results if isinstance(value.type, TensorType)}
    return found
