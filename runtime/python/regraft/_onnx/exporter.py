"""Puts rewritten graphs back into the model that they came from.

All that the graph file has no word for stays as it was: functions, metadata, the names and declared
types of inputs and outputs, and the weights, which are not even copied.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from regraft._config.rule_set import Graph
from regraft._ir.terms import Node, TensorType, UnrankedType, Value, Word
from regraft._onnx.calls import outputs_of
from regraft._onnx.dialect import STANDARD_DOMAINS
from regraft._onnx.files import subgraphs
from regraft._onnx.importer import MAIN, Imported
from regraft._onnx.literals import DTYPES, NUMBERS, is_number, make_tensor
from regraft._onnx.names import Names
from regraft._onnx.nodes import make_node
from regraft._onnx.precomputation import precompute
from regraft._support.errors import Error

_IDENTITY_SINCE = {"onnx_sequence": 14, "onnx_optional": 16}


def export_model(source: Imported, rewritten: Graph, path: str) -> None:
    """It uses up `source`."""
    writer = _ModelWriter(source, rewritten)
    source.file.write(writer.write(), path, writer.added)


class _ModelWriter:
    def __init__(self, source: Imported, rewritten: Graph) -> None:
        self.source, self._model = source, source.file.proto
        self.graphs = {graph.name: graph for graph in rewritten.file()}
        self.reserved = Names([*_value_names(self._model.graph), *source.weights])
        self.node_names = Names()
        self.domains: set[str] = set()
        self.added = 0
        """The bytes of new tensors."""
        self.initializers = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self.main_names = {name for node in self._model.graph.node for name in node.output}
        self._tensors: dict[str, TensorProto] = {}
        self._weights: dict[str, str] = {}
        self._kept: set[str] = set()

    def write(self) -> ModelProto:
        graph = self._model.graph
        made = _GraphWriter(self, MAIN).write()
        self._drop_unread(graph)
        constants = []
        for name, tensor in self._tensors.items():
            is_old = self._model.ir_version < 4  # where an initializer must be an input too
            if is_old and _suits_constant(tensor, self.source.file.opset):
                constants.append(_constant_node(name, tensor))
                continue
            graph.initializer.add().CopyFrom(tensor)
            graph.initializer[-1].name = name
            if is_old:
                graph.input.append(
                    helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
                )
        for part in ("node", "value_info"):
            graph.ClearField(part)
        graph.node.extend([*constants, *made.node])
        graph.value_info.extend(made.value_info)
        imported = {entry.domain for entry in self._model.opset_import} | set(STANDARD_DOMAINS)
        for domain in sorted(self.domains - imported):
            self._model.opset_import.add(domain=domain, version=1)
        return self._model

    def _drop_unread(self, graph: GraphProto) -> None:
        origin = self.source.graphs[MAIN]
        gone = self.source.frozen - self._kept - {tensor.name for tensor in origin.unread}
        for part in (graph.initializer, graph.input):
            for position in reversed(range(len(part))):
                if part[position].name in gone:
                    del part[position]

    def weight(self, key: str) -> TensorProto | None:
        known = self.source.weights.get(key)
        return known and self.source.file.loaded(known)

    def name_of_weight(self, key: str) -> str:
        if key not in self.source.weights or key in self.initializers:
            return self.keep(key)
        if key not in self._weights:  # the value of a Constant node, or a subgraph's initializer
            self._weights[key] = self.reserved.add(key)
            self._tensors[self._weights[key]] = self.source.weights[key]
        return self._weights[key]

    def holds(self, name: str, tensor: TensorProto) -> bool:
        """Whether that initializer is this tensor. A replacement takes the name of any value."""
        if name not in self.initializers:
            return False
        own = numpy_helper.to_array(self.source.file.loaded(self.initializers[name]))
        return bool(numpy_helper.from_array(own) == tensor)

    def keep(self, initializer: str) -> str:
        self._kept.add(initializer)
        return initializer

    def add_tensor(self, wanted: str, tensor: TensorProto) -> str:
        """The main graph holds all tensors. This one gets a name that no graph has had."""
        return self.put_tensor(self.reserved.add(wanted), tensor)

    def put_tensor(self, name: str, tensor: TensorProto) -> str:
        self._tensors[name] = tensor
        self.added += len(tensor.raw_data)
        return name


class _GraphWriter:
    def __init__(self, model: _ModelWriter, name: str, around: "_Around | None" = None) -> None:
        if name not in model.source.graphs:
            raise Error(f"a rule has made the graph '{name}', and no model has a place for that")
        self.opset = model.source.file.opset
        self._model, self._origin = model, model.source.graphs[name]
        self._is_main = name == MAIN
        nodes = model.graphs[name].nodes()
        inputs = [node.results[0].name for node in nodes if node.op == "input"]
        self._own_inputs = inputs[: self._origin.inputs]
        self._around = around
        outer = around.values if around else []
        self._outer = dict(zip(inputs[self._origin.inputs :], outer, strict=True))
        self._nodes, self._computed = precompute(nodes, self.opset, self._given_tensor)
        self._definitions = {value.name: node for node in self._nodes for value in node.results}
        self._names: dict[str, str] = {}
        self.visible: set[str] = set(around.graph.visible if around else ())
        """The names in this graph and in those around it, none of which may be given twice."""
        self._graph = GraphProto()

    def write(self) -> GraphProto:
        original = self._origin.proto
        self._bind_inputs()
        returned: list[Value] = self._nodes[-1].arguments[0]
        outputs = self._name_outputs(returned)
        for node in self._nodes[:-1]:
            if node.op not in ("input", "param", "constant"):
                self._add(node)
        for name, value in dict(zip(outputs, returned, strict=True)).items():
            self._give(value, name)
        results = {self._names.get(v.name): v.type for n in self._nodes for v in n.results}
        noted = [each for each in original.value_info if _agrees(each, results.get(each.name))]
        self._graph.value_info.extend(noted)
        if not self._is_main:
            self._finish_subgraph(outputs)
        return self._graph

    def _bind_inputs(self) -> None:
        own = [self._origin.names[name] for name in self._own_inputs]
        self._inputs = own if self._is_main else [self._claim(name) for name in own]
        self._names |= zip(self._own_inputs, self._inputs, strict=True)
        if self._is_main:
            graph = self._origin.proto
            self.visible |= {given.name for given in (*graph.input, *graph.initializer)}

    def _name_outputs(self, returned: list[Value]) -> list[str]:
        """A result of a call takes the name of the first output that it is."""
        declared = [given.name for given in self._origin.proto.output]
        names = declared if self._is_main else [self._claim(name) for name in declared]
        self.visible.update(names)
        for value, name in zip(returned, names, strict=True):
            node = self._definitions.get(value.name)
            if node and node.op not in ("input", "param", "constant"):
                self._names.setdefault(value.name, name)
        return names

    def _give(self, value: Value, output: str) -> None:
        tensor = self._tensor_to_add(value)
        if tensor is not None and self._is_main and self._model.holds(output, tensor):
            self._model.keep(output)
        elif tensor is not None and _suits_constant(tensor, self.opset):
            self._graph.node.append(_constant_node(output, tensor))
        elif (name := self.name_of(value)) != output:
            if isinstance(value.type, Word) and self.opset < _IDENTITY_SINCE.get(
                value.type.name, 0
            ):
                raise Error(f"rules have merged {output!r} and {name!r}, which needs a later opset")
            self._graph.node.add(op_type="Identity", input=[name], output=[output])

    def _finish_subgraph(self, outputs: list[str]) -> None:
        graph, original = self._graph, self._origin.proto
        graph.name, graph.doc_string = original.name, original.doc_string
        graph.metadata_props.extend(original.metadata_props)
        graph.quantization_annotation.extend(original.quantization_annotation)
        for tensor in self._origin.unread:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = self._claim(tensor.name)
        graph.input.extend(original.input)
        graph.output.extend(original.output)
        for given, name in zip((*graph.input, *graph.output), self._inputs + outputs, strict=True):
            given.name = name

    def _claim(self, name: str) -> str:
        """The name that a value has had, unless another has it by now."""
        if name in self.visible or (not self._is_main and name in self._model.main_names):
            name = self._model.reserved.add(name)
        self.visible.add(name)
        return name

    def _add(self, call: Node) -> None:
        number, originals = call.tags.get("id"), self._model.source.nodes
        original = (
            originals[number]
            if isinstance(number, int) and number in range(len(originals))
            else None
        )
        node = make_node(call, self, original)
        node.output.extend(outputs_of(call, self._name_result))
        if original is not None:
            _inherit(node, original, self._model.node_names)
        self._model.domains.add(node.domain)
        self._graph.node.append(node)

    def _name_result(self, value: Value) -> str:
        if value.name not in self._names:
            had = self._origin.names.get(value.name)
            name = self._claim(had) if had else self._model.reserved.add(value.name)
            self._names[value.name] = name
        return self._names[value.name]

    def _tensor_to_add(self, value: Value) -> TensorProto | None:
        """If it is a constant, or has been computed."""
        node = self._definitions.get(value.name)
        if node is None or node.op != "constant":
            return self._computed.get(value.name)
        if not isinstance(value.type, TensorType):
            raise Error(f"a rule has made the constant %{value.name}, which is no tensor")
        return make_tensor(value.type, node.arguments[0])

    # What `make_node` asks.

    def name_of(self, value: Value | TensorProto) -> str:
        if isinstance(value, TensorProto):
            return self._model.add_tensor("number", value)
        if value.name not in self._names:
            self._names[value.name] = self._name_tensor(value)
        return self._names[value.name]

    def _name_tensor(self, value: Value) -> str:
        if self._around and value.name in self._outer:
            return self._around.graph.name_of(self._outer[value.name])
        tensor = self._tensor_to_add(value)
        if tensor is None:
            return self._model.name_of_weight(self._definitions[value.name].arguments[0])
        had = self._origin.names.get(value.name, "")
        if self._is_main and self._model.holds(had, tensor):
            return self._model.keep(had)
        if self._is_main and had and had not in self.visible:
            self.visible.add(had)
            return self._model.put_tensor(had, tensor)
        return self._model.add_tensor(value.name, tensor)

    def elements_of(self, value: Value) -> list[Any] | None:
        node = self._definitions.get(value.name)
        return node.arguments[0] if node and node.op == "constant" else None

    def tensor_of(self, value: Value) -> TensorProto | None:
        node = self._definitions.get(value.name)
        if node and node.op in ("param", "input"):
            return self._given_tensor(node)
        return self._tensor_to_add(value)

    def _given_tensor(self, node: Node) -> TensorProto | None:
        """What a parameter or an input holds in every run."""
        if node.op == "param":
            return self._model.weight(node.arguments[0]) if "frozen" in node.tags else None
        outer = self._outer.get(node.results[0].name)
        return self._around.graph.tensor_of(outer) if self._around and outer else None

    def subgraph(self, name: str, outer: list[Value]) -> GraphProto:
        return _GraphWriter(self._model, name, _Around(self, outer)).write()


class _Around(NamedTuple):
    """The graph that holds a subgraph, and the values that it hands in."""

    graph: _GraphWriter
    values: list[Value]


def _suits_constant(tensor: TensorProto, opset: int) -> bool:
    return opset >= 9 or DTYPES[tensor.data_type] in ("f16", "f32", "f64")


def _constant_node(name: str, tensor: TensorProto) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=tensor)


def _inherit(node: NodeProto, original: NodeProto, names: Names) -> None:
    if original.name:
        node.name = names.add(str(original.name))
    if original.doc_string:
        node.doc_string = original.doc_string
    node.metadata_props.extend(original.metadata_props)
    if node.op_type == original.op_type:
        if original.HasField("domain") and {node.domain, original.domain} <= {*STANDARD_DOMAINS}:
            node.domain = original.domain
        if original.overload:
            node.overload = original.overload
        node.device_configurations.extend(original.device_configurations)
        notes = {each.name: each.doc_string for each in original.attribute if each.doc_string}
        for attribute in node.attribute:
            if attribute.name in notes:
                attribute.doc_string = notes[attribute.name]


def _agrees(noted: ValueInfoProto, type_: object) -> bool:
    """Whether what the model notes of a value still holds."""
    if not isinstance(type_, TensorType | UnrankedType):
        return type_ is not None
    tensor = noted.type.tensor_type
    if tensor.elem_type not in (TensorProto.UNDEFINED, NUMBERS.get(type_.dtype)):
        return False
    if isinstance(type_, UnrankedType) or not tensor.HasField("shape"):
        return True
    return len(tensor.shape.dim) == len(type_.shape) and all(
        not is_number(said) or not isinstance(size, int) or said.dim_value == size
        for said, size in zip(tensor.shape.dim, type_.shape, strict=True)
    )


def _value_names(graph: GraphProto) -> Iterator[str]:
    yield from (given.name for given in (*graph.input, *graph.initializer, *graph.output))
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    for node in graph.node:
        yield from node.output
        for inner in subgraphs(node):
            yield from _value_names(inner)
