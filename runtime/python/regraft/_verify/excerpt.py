"""Cuts small graphs out of a large one."""

import dataclasses
import itertools
import re
from collections.abc import Iterator

from regraft._compat.private import tree_leaves
from regraft._engine import Module, spell
from regraft._ir.terms import GraphName, Node, TensorType, Value

_DEPTHS = (0, 1, 2, 4, 8, 16)
_MOST_USES = 8


def excerpts(module: Module, graph: str, root: str) -> Iterator[str]:
    """Ever larger files with the value `root` and what it is computed from. What is cut off becomes
    an input. A parameter stands with its first uses and its gradient."""
    nodes, lines = module.nodes(graph), module.lines(graph)
    places = {value.name: index for index, node in enumerate(nodes) for value in node.results}
    index = places.get(root.removeprefix("%"))
    if index is None:  # a rule made it, and named it after its operand
        stems = [name for name in places if root.startswith(f"%{name}_")]
        if not stems:
            return
        index = places[max(stems, key=len)]
    choices = [{index}]
    if nodes[index].op == "param":
        users = [i for i, node in enumerate(nodes) if nodes[index].results[0] in _operands(node)]
        gradient = [i for i in users if nodes[i].op == "grad"]
        calls = [i for i in users if nodes[i].results]
        choices = [{index, *gradient, *calls[:count]} for count in (1, _MOST_USES)]

    text = module.text()
    declarations = text[: text.index("\ngraph ") + 1]
    heading = re.search(rf"^graph {re.escape(graph)}[( ].*$", text, re.MULTILINE)
    assert heading
    tried = []
    for depth, ends in itertools.product(_DEPTHS, choices):
        kept = set(ends)
        for _ in range(depth):
            kept |= {places[value.name] for i in kept for value in _operands(nodes[i])}
        nested = any(isinstance(a, GraphName) for i in kept for a in nodes[i].arguments)
        if kept not in tried and not nested:
            tried.append(kept)
            body = _body(nodes, lines, places, kept, ends)
            yield "\n".join([declarations + heading[0], *body, "}\n"])


def _operands(node: Node) -> list[Value]:
    return [leaf for leaf in tree_leaves(node.arguments) if isinstance(leaf, Value)]


def _body(
    nodes: list[Node], lines: list[str], places: dict[str, int], kept: set[int], ends: set[int]
) -> Iterator[str]:
    needed = {value.name: value for i in sorted(kept) for value in _operands(nodes[i])}
    for name, value in needed.items():
        if places[name] not in kept:
            whole = nodes[places[name]].op in ("param", "constant")
            yield lines[places[name]] if whole else f"%{name} = input : {spell(value.type)}"
    yield from (lines[i] for i in sorted(kept) if nodes[i].op != "grad")
    results = [value for i in sorted(ends) if nodes[i].op != "param" for value in nodes[i].results]
    tensors = [value for value in results if isinstance(value.type, TensorType)]
    for value in tensors:
        assert isinstance(value.type, TensorType)
        dense = spell(dataclasses.replace(value.type, strides=None))
        copy = f"aten.clone(%{value.name}, memory_format=contiguous_format)"
        yield f"%{value.name}.copy = {copy} : {dense}"
    yield "return " + ", ".join(f"%{value.name}.copy" for value in tensors)
    if gradients := [lines[i] for i in sorted(kept) if nodes[i].op == "grad"]:
        yield from ["backward:", *gradients]
