"""Calls of the user's operators that write their arguments."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from regraft._compat import private
from regraft._compat.functions import is_in_place
from regraft._support.errors import Unsupported


def written_by(call: Node) -> list[Node]:
    """Of a node of Dynamo's graph."""
    if private.is_custom_operator(call.target):
        written = private.written_arguments(call.target, call.args, call.kwargs)
    else:
        written = [*call.args[:1]] if is_in_place(call.target) else []
    return [node for node in private.tree_leaves(written) if isinstance(node, Node)]


def unwrap_writes(graph: GraphModule) -> None:
    """AOTAutograd wraps each such call, so that it gives new values after its results. In the step
    graph the operator itself writes to copies."""
    for wrapped in graph.graph.find_nodes(op="call_function", target=private.FUNCTIONALIZED):
        op: Any = wrapped.args[0]
        written = private.written_parameters(op)
        _check_aliases(wrapped, written)
        count = len(wrapped.meta["val"]) - len(written)
        with graph.graph.inserting_before(wrapped):
            copies = {name: map_arg(wrapped.kwargs.get(name), _copy) for name in written}
            call = graph.graph.call_function(op, (), {**wrapped.kwargs, **copies})
        results = wrapped.meta["val"][:count]
        call.meta = wrapped.meta | {"val": results[0] if count == 1 else results}
        for item in list(wrapped.users):
            if (index := item.args[1]) >= count:
                _replace(item, copies[written[index - count]])
            elif count == 1:
                _replace(item, call)
            else:
                item.replace_input_with(wrapped, call)
        graph.graph.erase_node(wrapped)


def _check_aliases(wrapped: Node, written: list[str]) -> None:
    def storages(arguments: object) -> list[int]:
        nodes = (leaf for leaf in private.tree_leaves(arguments) if isinstance(leaf, Node))
        values = (node.meta.get("val") for node in nodes)
        return [private.storage_id(value) for value in values if isinstance(value, torch.Tensor)]

    given = storages(dict(wrapped.kwargs))
    if any(given.count(own) > 1 for own in storages([wrapped.kwargs.get(n) for n in written])):
        raise Unsupported(f"{wrapped.args[0]} writes an argument that shares memory with another")


def _copy(operand: Node) -> Node:
    made = operand.graph.call_function(torch.ops.aten.clone.default, (operand,))
    made.meta = made.next.meta | {"val": operand.meta["val"].clone()}
    return made


def _replace(item: Node, new: Any) -> None:
    """`new` is a node, or a list of them."""
    if isinstance(new, Node):
        item.replace_all_uses_with(new)
        new.name = item.name  # by which backward takes it
    for part in list(item.users):
        assert part.target is operator.getitem
        _replace(part, new[part.args[1]])
    item.graph.erase_node(item)
