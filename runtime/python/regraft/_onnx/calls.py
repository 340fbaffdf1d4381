"""Single calls and closed parts of a graph: their types from onnx, and their results from
onnxruntime."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    checker,
    helper,
    shape_inference,
)

from regraft._engine import spell
from regraft._ir.terms import Node, TensorType, Value
from regraft._onnx.dialect import form_of
from regraft._onnx.doubts import ON_IMAGES, Operand, has_doubtful_sizes
from regraft._onnx.literals import PLAIN, elements_of, make_tensor, spell_type, type_proto
from regraft._onnx.nodes import make_node
from regraft._support.errors import Error, first_line

Array = numpy.ndarray[Any, Any]
Given = Callable[[Node], TensorProto | None]
"""What a parameter or an input holds in every run, if that is known."""


class Excerpt:
    """A model of some nodes, among which are the definitions of all that they read."""

    def __init__(self, nodes: Sequence[Node], opset: int, given: Given | None = None) -> None:
        self.opset = opset
        self._definitions = {value.name: node for node in nodes for value in node.results}
        self._given = given
        imports = [helper.make_opsetid("", opset)]
        version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
        self.model = ModelProto(ir_version=version, opset_import=imports)
        graph = self.model.graph
        graph.name = "excerpt"
        for node in nodes:
            if node.op == "input" and given is None:
                graph.input.add(name=node.results[0].name, type=type_proto(node.results[0].type))
            elif node.op in ("constant", "param", "input"):
                graph.initializer.add().CopyFrom(self._held(node))
                graph.initializer[-1].name = node.results[0].name
            elif node.op != "return":
                graph.node.append(make_node(node, self))
                graph.node[-1].output.extend(outputs_of(node, lambda value: value.name))

    def name_of(self, value: Value | TensorProto) -> str:
        if isinstance(value, TensorProto):
            value.name = f"%{len(self.model.graph.initializer)}"
            self.model.graph.initializer.append(value)
        return str(value.name)

    def elements_of(self, value: Value) -> list[Any] | None:
        node = self._definitions[value.name]
        return node.arguments[0] if node.op == "constant" else None

    def tensor_of(self, value: Value) -> TensorProto | None:
        node = self._definitions[value.name]
        return self._held(node) if node.op in ("constant", "param") else None

    def subgraph(self, name: str, outer: list[Value]) -> GraphProto:
        raise Error(f"the graph '{name}' cannot be run ahead of time")

    def _held(self, node: Node) -> TensorProto:
        type_ = node.results[0].type
        if node.op != "constant":
            if (tensor := self._given and self._given(node)) is None:
                raise Error(f"%{node.results[0].name} is not known ahead of time")
            return tensor
        assert isinstance(type_, TensorType)
        return make_tensor(type_, node.arguments[0])

    def run(self, wanted: Sequence[Value]) -> list[Array] | None:
        """None if onnxruntime has no kernel for a call, or if the call fails."""
        self.model.graph.output.extend(helper.make_empty_tensor_value_info(v.name) for v in wanted)
        try:
            arrays: list[Array] = start_session(self.model.SerializeToString()).run(None, {})
        except ImportError:
            raise
        except Exception:  # its errors have no other base
            return None
        fits = [_has_type(array, value.type) for array, value in zip(arrays, wanted, strict=True)]
        return arrays if all(fits) else None


def outputs_of(node: Node, name_of: Callable[[Value], str]) -> list[str]:
    names = ["" if value.type is None else name_of(value) for value in node.results]
    while names and not names[-1] and node.op != "onnx.node":
        names.pop()
    return names


def start_session(model: bytes | str) -> Any:
    """One that runs the model as it is written, and prints nothing."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def _has_type(array: object, type_: object) -> bool:
    if not isinstance(array, numpy.ndarray) or not isinstance(type_, TensorType):
        return False
    wanted = helper.tensor_dtype_to_np_dtype(type_proto(type_).tensor_type.elem_type)
    sizes = zip(type_.shape, array.shape, strict=False)
    agrees = all(not isinstance(said, int) or said == size for said, size in sizes)
    return bool(array.dtype == wanted and array.ndim == len(type_.shape) and agrees)


def _opset_of(nodes: Sequence[Node]) -> int:
    opset = nodes[-1].tags.get("opset")
    if not isinstance(opset, int):
        raise Error("this graph does not say its opset: end it as in 'return %y {opset=21}'")
    return opset


def evaluate(nodes: Sequence[Node]) -> list[list[Any]] | None:
    """The elements of the outputs of a graph that has no inputs. Absent ones have none."""
    outputs: list[Value] = nodes[-1].arguments[0]
    wanted = [value for value in outputs if value.type is not None]
    if not all(isinstance(v.type, TensorType) and v.type.dtype in PLAIN for v in wanted):
        return None
    opset = _opset_of(nodes)
    try:
        arrays = Excerpt(nodes, opset).run(wanted)
    except Error:
        return None
    found = iter(arrays or [])
    return (
        None
        if arrays is None
        else [[] if v.type is None else elements_of(next(found)) for v in outputs]
    )


def infer_types(nodes: Sequence[Node]) -> list[str] | str | None:
    """For a graph of one call: its results' types, or why it is wrong, or None."""
    call, opset = nodes[-2], _opset_of(nodes)
    form = form_of(call.op.removeprefix("onnx."), opset)
    if call.op == "onnx.node" or (form is not None and form.results[-1].endswith("[]")):
        return None
    try:
        model = Excerpt(nodes, opset).model
    except Error as error:
        return str(error)
    assert form is not None
    # The optional results are absent from a call that a rule makes, unless all are optional.
    made = [not kind.endswith("?") or form.results[0].endswith("?") for kind in form.results]
    del model.graph.node[0].output[:]
    model.graph.node[0].output.extend(v.name for v, m in zip(call.results, made, strict=True) if m)
    sizes = {d.dim_param for given in model.graph.input for d in given.type.tensor_type.shape.dim}
    try:
        inferred = shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError) as error:
        known = all(spell(value.type) != "?" for node in nodes[:-2] for value in node.results)
        return first_line(error) if known else None
    node = model.graph.node[0]
    if has_doubtful_sizes(node, _operands(node, nodes[:-2]), opset):
        leading = call.arguments[0].type if node.op_type in ON_IMAGES else None
        for given in inferred.graph.value_info:
            _keep_leading_sizes(given.type.tensor_type.shape.dim, leading)
    types = {
        given.name: spell_type(given.type, lambda name: name if name and name in sizes else "?")
        for given in inferred.graph.value_info
    }
    return [
        types.get(v.name, "?") if m else "none" for v, m in zip(call.results, made, strict=True)
    ]


def _operands(node: NodeProto, definitions: Sequence[Node]) -> list[Operand]:
    known = {
        value.name: Operand(type_proto(value.type), n.arguments[0] if n.op == "constant" else None)
        for n in definitions
        for value in n.results
    }
    return [known.get(name, Operand(TypeProto(), None)) for name in node.input]


def _keep_leading_sizes(sizes: Any, operand: object) -> None:
    """Those of the batch and the channels, where they are the operand's."""
    leading = list(type_proto(operand).tensor_type.shape.dim[:2])
    for position, size in enumerate(sizes):
        if size not in leading[position : position + 1]:
            size.Clear()
