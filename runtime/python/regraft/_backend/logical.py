"""Makes Dynamo's graph take whole, plain parameters, so that it is the same on every rank.

AOTAutograd then traces a single-device model. At run time the compiled graph is given each rank's
shard in the place of the whole parameter, and the rewritten graph expects exactly that.
"""

import operator
from collections.abc import Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node

from regraft._compat import private
from regraft._compat.functions import changes_geometry, name_of
from regraft._distributed.placement import laid_out
from regraft._distributed.unshard import unsharded
from regraft._fx.nodes import bodies, dense_examples, example, outputs, placeholders, storage
from regraft._fx.writes import written_by
from regraft._support.errors import Unsupported

_CHANGES_OF_STORAGE = ("set_", "shallow_copy_data_")


def check_inputs(
    graph: GraphModule, inputs: Sequence[object], parameters: Mapping[int, str]
) -> None:
    """Raises if the graph cannot be made logical."""
    for position, value in enumerate(inputs):
        if position not in parameters and private.is_traceable_wrapper_subclass(value):
            raise Unsupported(f"an input is a {type(value).__name__}")
    for result in map(example, outputs(graph)):
        if private.is_traceable_wrapper_subclass(result) and not isinstance(result, DTensor):
            raise Unsupported(f"a result is a {type(result).__name__}")
    stored = {node for i, node in enumerate(placeholders(graph)) if i in parameters}
    for body in bodies(graph):
        if any(changes_geometry(node.target) for node in body.graph.nodes):
            _check_geometry(body)
        markers: dict[int | None, Node] = {}
        for node in body.graph.nodes:
            spread = any(isinstance(example(operand), DTensor) for operand in node.all_input_nodes)
            if node.target is unsharded:
                markers[storage(node)] = node
            elif spread and not isinstance(node.target, private.HigherOrderOperator):
                raise Unsupported("a parameter is used as a DTensor, not as its module's attribute")
            if marker := markers.get(storage(node) or 0):
                _check_writes(marker, node, stored)
            if (
                name_of(node.target) in _CHANGES_OF_STORAGE
                and node.all_input_nodes[0].op == "placeholder"
            ):
                raise Unsupported("it gives a buffer or an input other data: use copy_")
            if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                _check_checkpoint(operator.attrgetter(node.args[0].target)(body))


def _check_geometry(body: GraphModule) -> None:
    """AOTAutograd takes a view again from what its base has become, with wrong gradients."""
    viewed: set[int] = set()
    for node in body.graph.nodes:
        operands = node.all_input_nodes
        if changes_geometry(node.target) and id(example(operands[0])) in viewed:
            raise Unsupported(f"it calls {name_of(node.target)} on a tensor that has a view")
        results = dense_examples(node)
        for operand in operands:
            base, shared = example(operand), storage(operand)
            if any(t is not base and private.storage_id(t) == shared for t in results):
                viewed.add(id(base))


def _check_checkpoint(body: GraphModule) -> None:
    """Autograd repeats its writes in backward, as to a norm's statistics. AOTAutograd does not."""
    given = set(map(storage, placeholders(body))) - {None}
    results = private.tree_leaves([example(node) for node in outputs(body)])
    if any(getattr(result, "requires_grad", False) for result in results):
        for node in body.graph.nodes:
            if not given.isdisjoint(map(storage, written_by(node))):
                raise Unsupported("a checkpoint writes a buffer, which backward must do again")


def _check_writes(marker: Node, alias: Node, stored: set[Node]) -> None:
    """A graph can write only what the model holds, and only so that autograd sees it."""
    parameter, name, _, strides = marker.args
    changed = name_of(alias.target) in (*_CHANGES_OF_STORAGE, "requires_grad_")
    value = example(alias)
    changed |= example(marker).requires_grad != example(parameter).requires_grad
    if not changed and storage(alias) and not value.is_inference() and private.version(value) > 0:
        is_held = parameter in stored and storage(parameter) == storage(marker)
        changed = (
            not is_held
            or bool(strides)
            or private.version(value) != private.version(example(marker))
        )
    if changed:
        raise Unsupported(f"it writes the parameter {name}")


def make_logical(
    graph: GraphModule, inputs: Sequence[object], parameters: Mapping[int, str]
) -> list[object]:
    """Removes the markers, and returns the inputs to trace the graph with."""
    for body in bodies(graph):
        for marker in body.graph.find_nodes(op="call_function", target=unsharded):
            _remove_marker(marker)
        body.recompile()
    logical = list(inputs)
    with private.fake_mode():
        for position in parameters:
            given = inputs[position]
            assert isinstance(given, torch.Tensor)
            logical[position] = torch.empty(
                given.shape,
                dtype=given.dtype,
                device=given.device,
                requires_grad=given.requires_grad,
            )
    return logical


def _remove_marker(marker: Node) -> None:
    """Only its cast and its strides stay, if it has any. The graph's inputs are contiguous."""
    (parameter,), (_, _, _, strides) = marker.all_input_nodes, marker.args
    value, stored = example(marker), example(parameter).dtype
    if value.dtype == stored and not strides:
        parameter.meta["example_value"] = value
        marker.replace_all_uses_with(parameter)
        marker.graph.erase_node(marker)
        return
    with private.fake_mode_of([value]):
        parameter.meta["example_value"] = value.to(stored).contiguous()
    if strides:
        marker.target, marker.args = _converted, (parameter, value.dtype, strides)
    else:
        marker.op, marker.target, marker.args = "call_method", "to", (parameter, value.dtype)


def _converted(parameter: torch.Tensor, dtype: torch.dtype, strides: Sequence[int]) -> torch.Tensor:
    return laid_out(parameter.to(dtype), strides)
