"""Lets a checkpoint's backward repeat forward: from the same inputs, and with the same draws."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from regraft._compat import aot, private


def state(device: torch.device) -> None: ...
def replay(saved: Node, device: torch.device) -> None: ...
def resume(before: Node, device: torch.device) -> None: ...


RANDOM_OPERATORS: dict[object, str] = {f: f"random.{f.__name__}" for f in (state, replay, resume)}
"""These only stand as targets in FX graphs."""


def save_copies(halves: aot.Halves, backward: GraphModule) -> None:
    """Of the inputs that are written, such as a batch norm's statistics."""
    forward, count = halves.forward, halves.output_count or 0
    inputs = forward.graph.find_nodes(op="placeholder")
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    output = forward.graph.output_node()
    returned = private.tree_leaves(output.args, lambda leaf: leaf is None)
    for given in (inputs[position] for position in halves.epilogue.written):
        if given in returned[count:]:
            with forward.graph.inserting_after(inputs[-1]):
                copy = forward.graph.call_function(torch.ops.aten.clone.default, (given,))
            copy.meta["val"] = given.meta["val"].clone()
            returned[returned.index(given, count)] = copy
            taken[given.name].name = copy.name
    output.args = (tuple(returned),)


def partition_with_draws(
    partition: aot.Partition, joint: GraphModule, inputs: Any, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """A draw that nothing uses stays in forward, as it advances the generator."""
    used, seeded = _used(joint), torch.Tag.nondeterministic_seeded
    dead = (node for node in joint.graph.nodes if node not in used and aot.is_of_forward(node))
    unused = [node for node in dead if seeded in getattr(node.target, "tags", ())]
    for index, draw in enumerate(unused):
        if isinstance(results := draw.meta["val"], list | tuple):
            with joint.graph.inserting_after(draw):
                unused[index] = joint.graph.call_function(operator.getitem, (draw, 0))
            unused[index].meta = draw.meta | {"val": results[0]}
    aot.with_first_outputs(joint, unused)
    count = num_fwd_outputs + len(unused)
    forward, backward = partition(joint, inputs, num_fwd_outputs=count, **options)
    output: Any = forward.graph.output_node()
    output.args = (tuple(output.args[0][len(unused) :]),)
    return forward, backward


def _used(graph: GraphModule) -> set[Node]:
    """The nodes that an output depends on."""
    used = {graph.graph.output_node()}
    for node in reversed(graph.graph.nodes):
        if node in used:
            used.update(node.all_input_nodes)
    return used


def unwrap_draws(forward: GraphModule, backward: GraphModule) -> None:
    """The partitioner wraps each repeated draw in a higher-order operator, which rules could not
    match. Forward saves the states in the order in which backward takes them."""
    wrapped = forward.graph.find_nodes(op="call_function", target=private.DRAW_AND_SAVE_STATE)
    draws = dict(map(_unwrap_in_forward, wrapped))
    returned = private.tree_leaves(forward.graph.output_node().args)
    saved = [node for node in returned if node in draws]
    repeated = backward.graph.find_nodes(op="call_function", target=private.DRAW_WITH_STATE)
    states = {call.args[0] for call in repeated}
    taken = [node for node in backward.graph.find_nodes(op="placeholder") if node in states]
    for kept, placeholder in zip(saved, taken, strict=True):
        placeholder.name = kept.name
        _unwrap_in_backward(placeholder, draws[kept])


def _unwrap_in_forward(call: Node) -> tuple[Node, Node]:
    """Gives the state's node and the draw's."""
    parts = {user.args[1]: user for user in call.users if user.target is operator.getitem}
    kept, results = parts[0], parts[1]
    call.target, call.args, call.meta = call.args[0], call.args[1:], results.meta  # type: ignore[assignment]
    kept.target, kept.args = state, (_device(call),)
    call.prepend(kept)
    results.replace_all_uses_with(call)
    call.graph.erase_node(results)
    return kept, call


def _unwrap_in_backward(kept: Node, original: Node) -> None:
    (call,) = kept.users
    call.target, call.args, call.meta = call.args[1], call.args[2:], dict(original.meta)  # type: ignore[assignment]
    with call.graph.inserting_before(call):
        before = call.graph.call_function(replay, (kept, _device(call)))
        before.meta["val"] = kept.meta["val"]
    with call.graph.inserting_after(call):
        call.graph.call_function(resume, (before, _device(call)))


def _device(draw: Node) -> Any:
    return private.tree_leaves(draw.meta["val"])[0].device
