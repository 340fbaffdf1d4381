"""Writes a model as a graph file, and keeps what that leaves out.

A small tensor becomes a constant, and any other a frozen parameter, in each graph that reads it.
What else a subgraph reads from outside, it takes as its last inputs.
"""

import itertools
import math
from collections import ChainMap, defaultdict
from dataclasses import dataclass, field
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto

from regraft._engine import spell
from regraft._ir.terms import GraphName, Value, Word
from regraft._onnx.dialect import OTHER, STANDARD_DOMAINS, Form, Parameter, form_of
from regraft._onnx.files import ModelFile
from regraft._onnx.literals import DTYPES, PLAIN, attribute_term, elements_of, spell_type
from regraft._onnx.names import Names, identifier, value_name
from regraft._onnx.scopes import MOST_ELEMENTS, Scope, loaded_array, read_scopes
from regraft._onnx.weights import tags_of
from regraft._support.errors import Error

MAIN = "main"
_MOST_FLOATS = 16
"""Of a constant. More would make the graph hard to read, and no rule looks at so many."""


@dataclass
class Origin:
    """The graph of the model that one of the file's came from."""

    proto: GraphProto
    inputs: int
    """How many inputs are its own."""
    unread: list[TensorProto]
    """Initializers that nothing read to begin with. They are somebody's data, and stay."""
    names: dict[str, str] = field(default_factory=dict)
    """What its values were called."""


@dataclass
class Imported:
    file: ModelFile
    text: str = ""
    graphs: dict[str, Origin] = field(default_factory=dict)
    nodes: list[NodeProto] = field(default_factory=list)
    """By their tag `id`."""
    weights: dict[str, TensorProto] = field(default_factory=dict)
    """By the names of their parameters."""
    frozen: set[str] = field(default_factory=set)
    """The names of the main graph's tensors that no caller can override."""


def import_model(file: ModelFile) -> Imported:
    return _ModelWriter(file).write()


class _ModelWriter:
    def __init__(self, file: ModelFile) -> None:
        self.result = Imported(file)
        self.main, self._symbols = read_scopes(file)
        self.result.frozen = set(self.main.tensors)
        self.lines = ["regraft 1"]
        self.weight_lines: list[tuple[int, str]] = []
        self.graph_names = Names([MAIN])
        self._weight_names = Names([*self.main.tensors, *self.main.defaults])
        self._weights: dict[int, str] = {}
        self._numbers: defaultdict[str, int] = defaultdict(itertools.count(1).__next__)

    def write(self) -> Imported:
        _GraphWriter(self, self.main, MAIN, ChainMap(), ChainMap()).write([])
        tags = tags_of(self.result.weights)
        for place, key in self.weight_lines:
            spelt = (f"{tag}={spell(value)}" for tag, value in tags[key].items())
            self.lines[place] += f" {{{', '.join(spelt)}}}"
        self.result.text = "\n".join(self.lines) + "\n"
        return self.result

    def spell_type(self, given: TypeProto | None) -> str:
        return "?" if given is None else spell_type(given, self._spell_size)

    def _spell_size(self, name: str) -> str:
        return name if name in self._symbols else f"?{self._numbers[name]}" if name else "?"

    def weight(self, name: str, tensor: TensorProto) -> str:
        """The name of its parameter. Graphs side by side may give one name to different tensors."""
        if id(tensor) not in self._weights:
            own = self.main.tensors.get(name) is tensor
            key = self._weights[id(tensor)] = name if own else self._weight_names.add(name)
            self.result.weights[key] = tensor
        return self._weights[id(tensor)]


class _GraphWriter:
    def __init__(
        self,
        model: _ModelWriter,
        scope: Scope,
        name: str,
        tensors: ChainMap[str, TensorProto | None],
        types: ChainMap[str, TypeProto],
    ) -> None:
        self._model, self._scope, self._name = model, scope, name
        computed = [*scope.inputs, *scope.defaults, *(o for n, _ in scope.nodes for o in n.output)]
        self._tensors = tensors.new_child({**dict.fromkeys(computed), **scope.tensors})
        self._types = types.new_child(scope.types)
        self._origin = model.result.graphs[name] = Origin(
            scope.proto, len(scope.inputs), scope.unread
        )
        self._opset = model.result.file.opset
        self._names = Names()
        self._values: dict[str, Value] = {}
        self._lines = [f"graph {name} {{"]
        self._weight_lines: list[tuple[int, str]] = []

    def write(self, outer: list[str]) -> None:
        for name in self._scope.inputs:
            self._lines.append(f"  %{self._define(name)} = input : {self._type(name)}")
        for name in outer:
            self._add_outer(name)
        for name in self._scope.defaults:
            line = f"  %{self._define(name)} = param {spell(name)} : {self._type(name)}"
            self._lines.append(line)
        for node, bodies in self._scope.nodes:
            self._add(node, bodies)
        outputs = ", ".join(spell(self._value(given.name)) for given in self._scope.proto.output)
        self._lines += [f"  return {outputs} {{opset={self._opset}}}", "}"]
        start = len(self._model.lines)
        self._model.weight_lines += [(start + place, key) for place, key in self._weight_lines]
        self._model.lines += self._lines

    def _add_outer(self, name: str) -> None:
        """One that only another graph of the node reads may have the name of a value here."""
        own = self._define(name) if name in self._scope.outer else self._names.add("unused")
        type_ = self._model.spell_type(self._types.parents.get(name))
        self._lines.append(f"  %{own} = input : {type_}")

    def _define(self, name: str) -> str:
        own = self._names.add(value_name(name))
        self._origin.names[own] = name
        self._values[name] = Value(own, None)
        return own

    def _type(self, name: str) -> str:
        return self._model.spell_type(self._scope.types.get(name))

    def _value(self, name: str) -> Value | None:
        if name and name not in self._values:
            tensor = self._tensors[name]
            assert tensor is not None
            self._add_tensor(self._define(name), name, tensor)
        return self._values.get(name)

    def _add_tensor(self, own: str, name: str, tensor: TensorProto) -> Value:
        if tensor.data_type not in DTYPES:
            raise Error(f"the tensor {name!r} has no valid type")
        type_ = f"{DTYPES[tensor.data_type]}{list(tensor.dims)}"
        if (elements := self._elements(name, tensor)) is not None:
            self._lines.append(f"  %{own} = constant {spell(elements)} : {type_}")
        else:
            key = self._model.weight(name, tensor)
            self._weight_lines.append((len(self._lines), key))
            self._lines.append(f"  %{own} = param {spell(key)} : {type_}")
        return Value(own, None)

    def _elements(self, name: str, tensor: TensorProto) -> list[Any] | None:
        dtype = DTYPES[tensor.data_type]
        most = _MOST_FLOATS if dtype.startswith("f") else MOST_ELEMENTS
        if dtype not in PLAIN or math.prod(tensor.dims) > most:
            return None
        return elements_of(loaded_array(self._model.result.file, name, tensor))

    def _add(self, node: NodeProto, bodies: list[Scope]) -> None:
        outer = [name for body in bodies for name in body.outer if self._tensors[name] is None]
        outer = list(dict.fromkeys(outer))
        graphs = iter([self._add_graph(node, body, outer) for body in bodies])
        attributes = {each.name: _attribute(each, graphs) for each in node.attribute}
        inputs = [self._value(name) for name in node.input]
        form = form_of(node.op_type, self._opset) if _is_standard(node) else None
        named = self._arguments(form, node, inputs, attributes) if form else None
        outputs = list(node.output)
        if form is None or named is None:
            op, positional = OTHER, [str(node.domain), str(node.op_type), inputs]
            pairs = [[str(name), _kept(value)] for name, value in attributes.items()]
            named = {"attributes": pairs} if pairs else {}
        else:
            op, positional = f"onnx.{node.op_type}", []
            outputs += [""] * (0 if _is_variadic(form) else len(form.results) - len(outputs))
        if outer:
            named["outer"] = [self._value(name) for name in outer]
        arguments = [*map(spell, positional), *(f"{key}={spell(x)}" for key, x in named.items())]
        self._add_line(node, f"{op}({', '.join(arguments)})", outputs)

    def _add_line(self, node: NodeProto, call: str, outputs: list[str]) -> None:
        results = ", %".join(self._define(o) if o else self._names.add("absent") for o in outputs)
        types = ", ".join(self._type(name) if name else "none" for name in outputs)
        tags = f"id={len(self._model.result.nodes)}"
        if module := str(node.name).strip("/").rpartition("/")[0]:
            tags += f", module={spell(module.replace('/', '.'))}"
        self._model.result.nodes.append(node)
        line = f"%{results} = {call} : {types}" if outputs else call
        self._lines.append(f"  {line} {{{tags}}}")

    def _add_graph(self, node: NodeProto, body: Scope, outer: list[str]) -> GraphName:
        wanted = identifier(f"{node.op_type}_{body.proto.name}"[:60], "body")
        name = self._model.graph_names.add(wanted)
        _GraphWriter(self._model, body, name, self._tensors, self._types).write(outer)
        return GraphName(name)

    def _arguments(
        self, form: Form, node: NodeProto, inputs: list[Value | None], attributes: dict[str, Any]
    ) -> dict[str, Any] | None:
        """By the parameters' names, if the node fits the signature."""
        named = _bound(form.inputs, inputs)
        if named is None or not _fits(form, node):
            return None
        operands = []
        for name, (parameter, default) in form.attributes.items():
            value = attributes.get(name, default)
            if value is None:
                if name in attributes or (parameter and parameter.default is not None):
                    return None
            elif parameter is None:
                if value != default:
                    return None
            elif parameter.kind.startswith("Tensor"):
                operands.append((parameter, value))
            elif parameter.kind.startswith("Type") and isinstance(value, int):
                named[parameter.name] = Word(DTYPES[value]) if value in DTYPES else None
            elif not _is_of_kind(value, parameter.kind):
                return None
            elif value != parameter.default:
                named[parameter.name] = value
        given = {*named, *(parameter.name for parameter, _ in operands)}
        if any(each.default is ... and each.name not in given for each in form.parameters):
            return None
        if any(value is None for value in named.values()):
            return None
        return named | {each.name: self._operand(node, each, value) for each, value in operands}

    def _operand(self, node: NodeProto, parameter: Parameter, value: Any) -> Value:
        """The constant that stands for an attribute."""
        own = self._names.add(parameter.name)
        if isinstance(value, TensorProto):
            return self._add_tensor(own, own, value)
        if isinstance(value, float):
            like = self._types.get(node.input[0], TypeProto()).tensor_type.elem_type
            type_ = f"{DTYPES.get(like, 'f32')}[]"
        elif isinstance(value, int):
            type_ = "i64[1]" if node.op_type == "TopK" else "i64[]"
        else:
            type_ = f"{'f32' if value and isinstance(value[0], float) else 'i64'}[{len(value)}]"
        elements = value if isinstance(value, list) else [value]
        self._lines.append(f"  %{own} = constant {spell(elements)} : {type_}")
        return Value(own, None)


def _is_standard(node: NodeProto) -> bool:
    return (
        node.domain in STANDARD_DOMAINS and isinstance(node.op_type, str) and node.op_type != "node"
    )


def _attribute(attribute: AttributeProto, graphs: Any) -> Any:
    if attribute.HasField("g"):
        return next(graphs)
    if attribute.graphs:
        return [next(graphs) for _ in attribute.graphs]
    return attribute.t if attribute.HasField("t") else attribute_term(attribute)


def _kept(value: Any) -> Any:
    """None stands for an attribute that the exporter takes from the model."""
    return None if isinstance(value, TensorProto) or value == [] else value


def _bound(parameters: list[Parameter], inputs: list[Value | None]) -> dict[str, Any] | None:
    named: dict[str, Any] = {}
    for position, parameter in enumerate(parameters):
        if parameter.kind.endswith("[]"):
            rest = inputs[position:]
            return None if None in rest else named | {parameter.name: rest}
        if position < len(inputs) and inputs[position] is not None:
            named[parameter.name] = inputs[position]
    return None if any(inputs[len(parameters) :]) else named


def _is_variadic(form: Form) -> bool:
    return form.results[-1].endswith("[]")


def _fits(form: Form, node: NodeProto) -> bool:
    """Whether it has no attribute and no output that the signature has no place for."""
    declared = form.schema.attributes
    if any(a.name not in declared or a.type != int(declared[a.name].type) for a in node.attribute):
        return False
    if _is_variadic(form):
        return all(node.output)
    absent = [i for i in range(len(form.results)) if i >= len(node.output) or not node.output[i]]
    return len(node.output) <= len(form.results) and all(form.results[i][-1] == "?" for i in absent)


def _is_of_kind(value: Any, kind: str) -> bool:
    """An attribute's own type may have changed between opsets."""
    wanted = {"int": int, "float": float, "str": str, "Graph": GraphName, "Type": Word}
    items = value if isinstance(value, list) else [value]
    same_shape = isinstance(value, list) == ("[]" in kind)
    return same_shape and all(isinstance(item, wanted[kind.rstrip("[]?")]) for item in items)
