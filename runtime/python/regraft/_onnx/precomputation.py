"""The values of one graph that are known before the model runs."""

from collections.abc import Sequence

from onnx import TensorProto, numpy_helper

from regraft._ir.terms import Node, TensorType, Value, values_in
from regraft._onnx.calls import Array, Excerpt, Given
from regraft._onnx.dialect import OTHER
from regraft._support.errors import Error

_LEAVES = ("constant", "param", "input")


def precompute(
    nodes: Sequence[Node], opset: int, given: Given
) -> tuple[list[Node], dict[str, TensorProto]]:
    """Runs the calls that are tagged `precomputed`. Gives the nodes that are still needed, and the
    tensors that take the others' place. A call that onnxruntime cannot run stays as it is."""
    fixed: dict[str, int] = {}
    for position, node in enumerate(nodes):
        if _is_fixed(node, fixed):
            fixed |= dict.fromkeys((value.name for value in node.results), position)
    needed: set[str] = set()
    kept: list[Node] = []
    tensors: dict[str, TensorProto] = {}
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        wanted = [value for value in node.results if value.name in needed]
        if node.op not in _LEAVES and node.results and node.results[0].name in fixed:
            arrays = _run(_cone(nodes, position, fixed), wanted, opset, given) if wanted else []
            if arrays is not None:
                tensors |= {
                    v.name: numpy_helper.from_array(a) for v, a in zip(wanted, arrays, strict=True)
                }
                continue
        kept.append(node)
        needed.update(value.name for value in values_in(node.arguments))
    return kept[::-1], tensors


def _is_fixed(node: Node, fixed: dict[str, int]) -> bool:
    """A replacement inherits tags, so the tag alone proves nothing."""
    if node.op in _LEAVES:
        return node.op == "constant" or bool({"frozen", "precomputed"} & node.tags.keys())
    operands = values_in(node.arguments)
    is_call = node.op.startswith("onnx.") and node.op != OTHER
    return is_call and "precomputed" in node.tags and all(v.name in fixed for v in operands)


def _cone(nodes: Sequence[Node], last: int, fixed: dict[str, int]) -> list[Node]:
    found, pending = {last}, [last]
    while pending:
        sources = {fixed[value.name] for value in values_in(nodes[pending.pop()].arguments)}
        pending += sources - found
        found |= sources
    return [nodes[position] for position in sorted(found)]


def _run(cone: list[Node], wanted: list[Value], opset: int, given: Given) -> list[Array] | None:
    if not all(isinstance(value.type, TensorType) for value in wanted):
        return None
    try:
        return Excerpt(cone, opset, given).run(wanted)
    except Error:
        return None
