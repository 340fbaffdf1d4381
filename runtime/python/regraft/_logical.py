"""Makes Dynamo's graph take whole, plain parameters, so that it is the same on every rank.

AOTAutograd then traces a single-device model. At run time the compiled graph is given each rank's
shard in the place of the whole parameter, and the rewritten graph expects exactly that.
"""

from collections.abc import Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node

from regraft import _private
from regraft._capture_stage import bodies
from regraft._errors import Unsupported
from regraft._modules import is_copy, written_in_forward
from regraft._translate import outputs, placeholders
from regraft._whole import whole


def check_inputs(
    graph: GraphModule, inputs: Sequence[object], parameters: Mapping[int, str]
) -> None:
    """Raises if the graph cannot be made logical."""
    for position, value in enumerate(inputs):
        if position not in parameters and _private.is_traceable_wrapper_subclass(value):
            raise Unsupported(f"an input is a {type(value).__name__}")
    for body in bodies(graph):
        for node in body.graph.nodes:
            spread = any(isinstance(_example(operand), DTensor) for operand in node.all_input_nodes)
            if node.target is whole:
                _check_marker(node)
            elif spread and not isinstance(node.target, _private.HigherOrderOperator):
                raise Unsupported("a parameter is used as a DTensor, not as its module's attribute")


def _check_marker(marker: Node) -> None:
    parameter, name, _ = marker.args
    example = _example(marker)
    if example.is_inference() or _private.version(example) == 0:
        return
    if is_copy(example, _example(parameter)):
        raise written_in_forward(str(name), _example(parameter))


def make_logical(
    graph: GraphModule, inputs: Sequence[object], parameters: Mapping[int, str]
) -> list[object]:
    """Removes the markers, and returns the inputs to trace the graph with."""
    _copy_returned_parameters(graph, parameters)
    for body in bodies(graph):
        for marker in body.graph.find_nodes(op="call_function", target=whole):
            _remove_marker(marker)
        body.recompile()
    logical = list(inputs)
    with _private.fake_mode():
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
    """Only its cast stays, if it has one."""
    (parameter,) = marker.all_input_nodes
    example, stored = _example(marker), _example(parameter).dtype
    if example.dtype == stored:
        parameter.meta["example_value"] = example
        marker.replace_all_uses_with(parameter)
        marker.graph.erase_node(marker)
    else:
        with _private.fake_mode_of([example]):
            parameter.meta["example_value"] = example.to(stored)
        marker.op, marker.target, marker.args = "call_method", "to", (parameter, example.dtype)


def _copy_returned_parameters(graph: GraphModule, parameters: Mapping[int, str]) -> None:
    """AOTAutograd would rebuild a returned view from its input, which at run time is the shard."""
    arguments = placeholders(graph)
    sources = [arguments[position] for position in parameters]
    sources += graph.graph.find_nodes(op="call_function", target=whole)
    examples = [e for source in sources if not isinstance(e := _example(source), DTensor)]
    output = graph.graph.output_node()
    for node in dict.fromkeys(node for node in outputs(graph) if isinstance(node, Node)):
        returned = _example(node)
        if not isinstance(returned, torch.Tensor):
            continue
        if any(_private.shares_storage(returned, example) for example in examples):
            with graph.graph.inserting_before(output):
                output.replace_input_with(node, graph.graph.call_method("clone", (node,)))


def _example(node: object) -> torch.Tensor:
    assert isinstance(node, Node)
    return node.meta.get("example_value")  # type: ignore[return-value]
