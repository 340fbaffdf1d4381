"""Cuts out of a plan what a rank runs to join in its collectives, with no batch of its own.

That is each gather, with the way to it from the parameters, and each reduction, of zeros, with the
way from it to the gradients. It is a graph of its own, which returns those gradients.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from regraft._distributed.turns import Excerpt
from regraft._engine import Module, spell
from regraft._ir.terms import Node, TensorType, Value, values_in
from regraft._runtime import Fingerprint

GRAPH = "excerpt"


def excerpt_for_others(
    module: Module, name: str, backward: bool, found: Fingerprint
) -> Excerpt | None:
    """None if what is sent depends on the batch in any other way."""
    if found.on_activations:
        return None
    nodes = module.nodes(name)
    reduces = dict(found.collectives)
    starts = {i for i, n in enumerate(nodes) if backward and n.op == "comm.add_deferred"}
    starts |= {place for place, is_reduction in reduces.items() if is_reduction}
    kept, means = set[int](), set[str]()
    for place, node in enumerate(nodes):
        carries = [value.name in means for value in values_in(node.arguments)]
        if place in starts or (any(carries) and node.op not in ("grad", "comm.release")):
            if place not in starts and not all(carries):
                return None
            kept.add(place)
            means |= {value.name for value in node.results}
    gathers = _with_ancestors(nodes, reduces.keys() - kept)
    if any(_is_not_shared(nodes[place], place in reduces) for place in gathers):
        return None
    gathered = {value.name for place in gathers for value in nodes[place].results}
    waits = (
        i for i, n in enumerate(nodes) if n.op == "comm.wait" and n.arguments[0].name in gathered
    )
    lines = [node for node in nodes if node.op == "grad" and node.arguments[1].name in means]
    owners = {node.results[0].name: node.arguments[0] for node in nodes if node.op == "param"}
    if any(line.arguments[0].name not in owners for line in lines):
        return None
    gradients = {owners[line.arguments[0].name]: line.arguments[1] for line in lines}
    texts = module.lines(name)
    return _write([(nodes[i], texts[i]) for i in sorted({*kept, *gathers, *waits})], gradients)


def _with_ancestors(nodes: Sequence[Node], places: Iterable[int]) -> set[int]:
    found, needed = set(places), set[str]()
    for place, node in reversed(list(enumerate(nodes))):
        if place in found or any(value.name in needed for value in node.results):
            found.add(place)
            needed |= {value.name for value in values_in(node.arguments)}
    return found


def _is_not_shared(node: Node, is_announced: bool) -> bool:
    """Whether it comes from more than the parameters, or is a collective of the other direction."""
    has_operands = next(values_in(node.arguments), None) is not None
    communicates = node.op.startswith(("comm.all_", "comm.reduce_"))
    return (not has_operands and node.op != "param") or (communicates and not is_announced)


def _write(lines: Sequence[tuple[Node, str]], gradients: dict[str, Value]) -> Excerpt | None:
    defined, body = set[str](), list[str]()
    for node, text in lines:
        for operand in values_in(node.arguments):
            if not _is_fixed(operand.type):
                return None
            body += [_zeros(operand)] * (operand.name not in defined)
            defined.add(operand.name)
        body.append(text)
        defined |= {value.name for value in node.results}
    returned = ", ".join(f"%{value.name}" for value in gradients.values())
    text = "\n".join(["regraft 1", f"graph {GRAPH} {{", *body, f"return {returned}", "}"])
    nodes = [node for node, _ in lines]
    return Excerpt(
        text,
        tuple((n.arguments[0], [*n.results[0].type.shape, 1][0]) for n in nodes if n.op == "param"),  # type: ignore[union-attr]
        tuple(gradients),
        frozenset(node.arguments[1] for node in nodes if node.op == "comm.add_deferred"),
    )


def _is_fixed(type: object) -> bool:
    return isinstance(type, TensorType) and all(isinstance(size, int) for size in type.shape)


def _zeros(value: Value) -> str:
    type: Any = value.type
    call = f"aten.zeros({type.shape}, dtype={type.dtype}, device={type.device})"
    return f"%{value.name} = {call} : {spell(dataclasses.replace(type, strides=None))}"
