"""Makes ONNX nodes of the dialect's calls, in the form that an opset has."""

from typing import Any, Protocol

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from regraft._ir.terms import GraphName, Node, TensorType, UnrankedType, Value, Word, values_in
from regraft._onnx.dialect import OTHER, Form, form_of
from regraft._onnx.literals import make_tensor, number_of
from regraft._support.errors import Error


class Surroundings(Protocol):
    """The graph that a node goes into."""

    opset: int

    def name_of(self, value: Value | TensorProto) -> str:
        """For a tensor, a new name under which the graph holds it."""

    def elements_of(self, value: Value) -> list[Any] | None:
        """If it is a constant."""

    def tensor_of(self, value: Value) -> TensorProto | None:
        """If it is known ahead of time."""

    def subgraph(self, name: str, outer: list[Value]) -> GraphProto: ...


def make_node(call: Node, graph: Surroundings, original: NodeProto | None = None) -> NodeProto:
    """With its operator, inputs and attributes. `original` is the node that it came from."""
    if call.op == OTHER:
        return _other_node(call, graph, original)
    dialect, _, op_type = call.op.partition(".")
    form = form_of(op_type, graph.opset) if dialect == "onnx" else None
    if form is None:
        raise Error(f"a rule has made {call.op}, which opset {graph.opset} does not have")
    given = {each.name: value for each, value in zip(form.parameters, call.arguments, strict=True)}
    outer = given.pop("outer", [])
    node = NodeProto(op_type=op_type)
    inputs = [given.pop(each.name) for each in form.inputs]
    for position, value in enumerate(inputs):
        dtype = _dtype_at(form, inputs, position)
        items = value if isinstance(value, list) else [value]
        node.input.extend(_input(item, graph, dtype) for item in items)
    while len(node.input) > form.schema.min_input and not node.input[-1]:
        node.input.pop()
    for name, (parameter, default) in form.attributes.items():
        kind = int(form.schema.attributes[name].type)
        value = parameter and _attribute_value(given.pop(parameter.name), kind, graph, outer)
        if value is not None and value != _attribute_value(default, kind, graph, outer):
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    for each in form.parameters:
        if given.get(each.name, each.default) != each.default:
            raise Error(
                f"a rule has given {call.op} '{each.name}', which opset {graph.opset} lacks"
            )
    return node


def _other_node(call: Node, graph: Surroundings, original: NodeProto | None) -> NodeProto:
    domain, op_type, inputs, attributes, outer = call.arguments
    node = NodeProto(op_type=op_type, input=[_input(each, graph) for each in inputs])
    if domain:
        node.domain = domain
    kept = {each.name: each for each in original.attribute} if original else {}
    for pair in attributes:
        match pair:
            case [str(name), None] if name in kept:
                node.attribute.append(kept[name])
            case [str(name), value] if value not in (None, []):
                made = _attribute_value(value, AttributeProto.TENSOR, graph, outer)
                node.attribute.append(helper.make_attribute(name, made))
            case _:
                raise Error(f"an attribute of {op_type} is a name and a value, and not {pair}")
    return node


def _input(value: Any, graph: Surroundings, dtype: str | None = None) -> str:
    """A rule may give a number for a tensor, which then has the dtype that the schema asks for."""
    if value is None or isinstance(value, Value):
        return "" if value is None else graph.name_of(value)
    if not isinstance(value, int | float):
        raise Error(f"a rule has given a node the input {value!r}, which is no value")
    own = "bool" if isinstance(value, bool) else "i64" if isinstance(value, int) else "f32"
    return graph.name_of(make_tensor(TensorType(dtype or own, []), [value]))


def _dtype_at(form: Form, inputs: list[Any], position: int) -> str | None:
    """That of another input with the same type variable."""
    formals = form.schema.inputs
    alike = [
        x for x, f in zip(inputs, formals, strict=False) if f.type_str == formals[position].type_str
    ]
    types = (value.type for value in values_in(alike))
    return next((t.dtype for t in types if isinstance(t, TensorType | UnrankedType)), None)


def _attribute_value(value: Any, kind: int, graph: Surroundings, outer: list[Value]) -> Any:
    match value:
        case Word(dtype):
            return number_of(dtype)
        case GraphName(name):
            return graph.subgraph(name, outer)
        case list():
            return [_attribute_value(item, kind, graph, outer) for item in value]
        case Value(name):
            is_tensor = kind == AttributeProto.TENSOR
            held = graph.tensor_of(value) if is_tensor else graph.elements_of(value)
            if held is None:
                raise Error(f"in opset {graph.opset}, %{name} must be a constant, as an attribute")
            is_single = kind in (AttributeProto.INT, AttributeProto.FLOAT)
            return _attribute_value(held[0], kind, graph, outer) if is_single else held
        case int() if kind == AttributeProto.FLOAT:
            return float(value)
    return value
