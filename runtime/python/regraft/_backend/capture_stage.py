"""Applies the capture stage's rules to Dynamo's graph, before AOTAutograd erases its guards."""

from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

from regraft._compat import private
from regraft._engine import Module
from regraft._fx.guards import guard_pairs, has_guards
from regraft._fx.nodes import bodies
from regraft._fx.writer import Call, GraphWriter, Source
from regraft._ir.terms import Word
from regraft._support.errors import Error, Unsupported

_OBJECT, _INT = Word("object"), Word("int")


def capture_graphs(graph: GraphModule, first: int = 0) -> list[GraphWriter]:
    return [_graph(f"body{number}", body) for number, body in enumerate(bodies(graph), first)]


def apply_capture_rules(
    graph: GraphModule, rewrite: Callable[[Source], tuple[Module, Module]]
) -> None:
    """`rewrite` gives the module before and after the rules."""
    nested = list(bodies(graph))
    if private.reorders_guards() and has_guards(nested):
        raise Unsupported("Dynamo has reordered the graph, which hides what a device guard covers")
    for body in nested:
        guard_pairs(body.graph)
    before, after = rewrite(Source(capture_graphs(graph)))
    for body, name in zip(nested, before.graphs(), strict=True):
        kept = after.nodes(name)
        ids = {node.tags.get("id") for node in kept}
        same = [node for node in before.nodes(name) if node.tags.get("id") in ids]
        if repr(kept) != repr(same):  # as NaN equals nothing
            raise Error("on a live model, rules of the capture stage can only erase nodes")
        for number, node in reversed(list(enumerate(body.graph.nodes, 1))):
            if number not in ids:
                body.graph.erase_node(node)
        body.recompile()


def _graph(name: str, body: GraphModule) -> GraphWriter:
    writer = GraphWriter(name, "capture")
    values: dict[Node, object] = {}
    for number, node in enumerate(body.graph.nodes, 1):
        arguments = [_term(item, values) for item in private.tree_leaves((node.args, node.kwargs))]
        operation, types = _operation(node, arguments)
        values[node] = next(iter(writer.add(operation, node.name, types, {"id": number})), None)
    return writer


def _operation(node: Node, arguments: list[object]) -> tuple[Call, list[Word]]:
    example = node.meta.get("example_value")
    if node.op in ("placeholder", "get_attr"):
        return Call("input"), [_INT if isinstance(example, int | torch.SymInt) else _OBJECT]
    if node.op == "output":
        return Call("return", [arguments]), []
    entering = node.target in private.GUARDS
    if entering or node.target in private.GUARDS.values():
        (index,) = arguments
        if not isinstance(index, int) and getattr(index, "type", None) != _INT:
            raise Unsupported("the index of a device guard is computed")
        return Call("device.enter" if entering else "device.restore", [index]), [_INT] * entering
    name = getattr(node.target, "__name__", str(node.target))
    return Call("dynamo.opaque" if _is_opaque(node) else "dynamo.call", [name, arguments]), [
        _OBJECT
    ]


def _is_opaque(node: Node) -> bool:
    if node.op == "call_method":
        return node.target == "cuda"
    target = node.target
    if isinstance(target, private.HigherOrderOperator) or private.is_custom_operator(target):
        return True
    home = getattr(target, "__module__", None) or ""
    ours = home.partition(".")[0] in ("torch", "_operator", "math", "builtins", "regraft")
    return not ours or home.startswith("torch.cuda")


def _term(item: object, values: dict[Node, object]) -> object:
    if isinstance(item, Node):
        return values[item]
    if isinstance(item, slice):
        return [_term(part, values) for part in (item.start, item.stop, item.step)]
    if str(item) == "cuda":  # a device or a string that means the current device
        return Word("cuda")
    small = isinstance(item, int) and abs(item) < 2**63
    return item if small or item is None or isinstance(item, float) else str(item)
