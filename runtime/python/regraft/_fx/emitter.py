"""Turns a run of a rewritten graph's calls into an FX graph."""

import contextlib
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from regraft._compat import private
from regraft._compat.literals import from_term, from_word
from regraft._engine import evaluate
from regraft._fx.calls import fx_arguments, target_of
from regraft._ir.terms import Node, TensorType, Value
from regraft._support.errors import Error

TAGS = "regraft_tags"
"""The key of an FX node's meta that holds the tags of the node that it stands for."""


def can_emit(node: Node) -> bool:
    return node.op == "constant" or target_of(node.op) is not None


def emit(
    calls: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Any],
    cleared: Collection[str] = (),
    uncast: Collection[Node] = (),
) -> GraphModule:
    """Zeros stand for the values that `cleared` names. The `uncast` calls run without autocast."""
    graph, root = Graph(), torch.nn.Module()
    values = {value.name: graph.placeholder(f"input_{i}") for i, value in enumerate(inputs)}

    def term(given: Any) -> Any:
        return from_term(given, lambda value: values[value.name])

    for node in calls:
        before = len(graph.nodes)
        if node.op == "constant":
            results = [_constant(graph, root, node)]
        else:
            with _without_autocast(graph, node) if node in uncast else contextlib.nullcontext():
                results = _call(graph, node, term(node.arguments))
        for value, result in zip(node.results, results, strict=True):
            values[value.name] = result
            if value.name in cleared:
                zeros = graph.call_function(torch.ops.aten.zeros_like.default, (result,))
                values[value.name] = zeros
        for made in itertools.islice(reversed(graph.nodes), len(graph.nodes) - before):
            made.meta[TAGS] = node.tags
    graph.output(tuple(term(list(outputs))))
    return GraphModule(root, graph)


def _call(graph: Graph, node: Node, arguments: list[Any]) -> list[Any]:
    if (op := target_of(node.op)) is None:
        raise Error(f"PyTorch has no operator {node.op}, so an FX graph cannot hold it")
    made = graph.call_function(op, *fx_arguments(op, arguments))
    returns = private.schema(op).returns if isinstance(op, private.Operator) else None
    if returns is None or (len(returns) == 1 and not isinstance(returns[0].type, torch.ListType)):
        return [made]
    return [graph.call_function(operator.getitem, (made, i)) for i in range(len(node.results))]


@contextlib.contextmanager
def _without_autocast(graph: Graph, node: Node) -> Iterator[None]:
    """As Dynamo spells `torch.autocast(enabled=False)`."""
    types = (value.type for value in node.results)
    device = next((type.device for type in types if isinstance(type, TensorType)), "cpu")
    settings = torch.device(device).type, None, False, None
    entered = graph.call_function(private.ENTER_AUTOCAST, settings)
    yield
    graph.call_function(private.EXIT_AUTOCAST, (entered,))


def _constant(graph: Graph, root: torch.nn.Module, node: Node) -> Any:
    type = node.results[0].type
    if not isinstance(type, TensorType):
        return node.arguments[0]
    with private.real_tensors():
        held = torch.tensor(node.arguments[0], dtype=from_word(type.dtype), device=type.device)
        held = held.view([evaluate(size, {}) for size in type.shape])
    setattr(root, name := f"held_{len(graph.nodes)}", held)
    return graph.call_function(torch.ops.aten.lift_fresh_copy.default, (graph.get_attr(name),))
