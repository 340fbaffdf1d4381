"""A model's graphs as the importer wants them: in order, with their tensors apart from their
nodes, and with the types that follow from the model's inputs.

The sizes that a model notes for its other values are often stale, and exporters give one name to
sizes that differ. No runtime minds, so neither is trusted here.
"""

import graphlib
import math
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    checker,
    helper,
    numpy_helper,
    shape_inference,
)

from regraft._onnx.dialect import STANDARD_DOMAINS
from regraft._onnx.doubts import (
    TRUSTED,
    Operand,
    has_doubtful_rank,
    has_doubtful_sizes,
    trusted_functions,
)
from regraft._onnx.files import ModelFile, subgraphs
from regraft._onnx.literals import DTYPES, elements_of, is_number
from regraft._onnx.names import Names, identifier
from regraft._support.errors import Error, first_line

MOST_ELEMENTS = 64
"""Of a tensor whose elements shape inference and the rules may see."""
_LITERAL_TYPES = {
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.FLOATS: TensorProto.FLOAT,
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.INTS: TensorProto.INT64,
    AttributeProto.STRING: TensorProto.STRING,
    AttributeProto.STRINGS: TensorProto.STRING,
}


@dataclass
class Scope:
    proto: GraphProto
    inputs: list[str] = field(default_factory=list)
    """Without those that have an initializer."""
    tensors: dict[str, TensorProto] = field(default_factory=dict)
    """The initializers that nothing can override, and the values of Constant nodes."""
    defaults: list[str] = field(default_factory=list)
    """The other initializers, which only the main graph has."""
    nodes: list[tuple[NodeProto, list["Scope"]]] = field(default_factory=list)
    outer: list[str] = field(default_factory=list)
    """What it reads of the graphs around it."""
    unread: list[TensorProto] = field(default_factory=list)
    """The initializers that nothing reads."""
    types: dict[str, TypeProto] = field(default_factory=dict)


def read_scopes(file: ModelFile) -> tuple[Scope, set[str]]:
    """The main graph, and the symbols for the sizes of its inputs."""
    main = _scope(file.proto.graph, has_defaults=file.proto.ir_version >= 4, is_main=True)
    if main.outer:
        raise Error(f"the model reads {main.outer[0]!r}, which nothing defines")
    skeleton = ModelProto(
        ir_version=max(file.proto.ir_version, 4),
        opset_import=file.proto.opset_import,
        functions=file.proto.functions,
    )
    large: list[ValueInfoProto] = []
    _fill(skeleton.graph, main, file, large)
    symbols = _name_sizes(skeleton.graph, main)
    skeleton.graph.input.extend(large)
    try:
        _note_types(main, shape_inference.infer_shapes(skeleton).graph)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError) as error:
        raise Error(f"the model's types do not fit together: {first_line(error)}") from error
    _Doubter(file).forget(main, ChainMap(), ChainMap(), {})
    return main, symbols


def _scope(graph: GraphProto, has_defaults: bool = False, is_main: bool = False) -> Scope:
    scope = Scope(graph, tensors={tensor.name: tensor for tensor in graph.initializer})
    for name in (given.name for given in graph.input):
        if name not in scope.tensors or not (is_main or has_defaults):
            scope.tensors.pop(name, None)
            scope.inputs.append(name)
        elif has_defaults:
            del scope.tensors[name]
            scope.defaults.append(name)
    if graph.sparse_initializer and not is_main:
        raise Error(f"the subgraph {graph.name!r} has a sparse initializer")
    scope.defaults += [sparse.values.name for sparse in graph.sparse_initializer]
    defined = [*scope.inputs, *scope.tensors, *scope.defaults]
    for node in graph.node:
        defined += filter(None, node.output)
        if (tensor := _constant(node)) is not None:
            scope.tensors[node.output[0]] = tensor
        else:
            scope.nodes.append((node, [_scope(inner) for inner in subgraphs(node)]))
    own = _distinct(defined)
    read = [name for entry in scope.nodes for name in _reads(*entry)]
    read += [output.name for output in graph.output]
    scope.outer = [name for name in dict.fromkeys(read) if name not in own]
    unread = scope.tensors.keys() - set(read)
    scope.unread = [tensor for tensor in graph.initializer if tensor.name in unread]
    scope.nodes = _in_order(scope.nodes)
    return scope


def _distinct(names: list[str]) -> set[str]:
    seen = set()
    for name in names:
        if name in seen or not isinstance(name, str):
            fault = "is defined twice" if name in seen else "is not named in UTF-8"
            raise Error(f"the value {name!r} {fault}")
        seen.add(name)
    return seen


def _constant(node: NodeProto) -> TensorProto | None:
    if node.op_type != "Constant" or node.domain not in STANDARD_DOMAINS:
        return None
    if len(node.attribute) != 1 or len(node.output) != 1:
        return None
    (attribute,) = node.attribute
    if attribute.type == AttributeProto.TENSOR:
        return attribute.t
    if attribute.type not in _LITERAL_TYPES:
        return None
    value = helper.get_attribute_value(attribute)
    sizes, elements = ([len(value)], value) if isinstance(value, list) else ([], [value])
    return helper.make_tensor("", _LITERAL_TYPES[attribute.type], sizes, elements)


def _reads(node: NodeProto, bodies: list[Scope]) -> Iterator[str]:
    yield from filter(None, node.input)
    for body in bodies:
        yield from body.outer


def _in_order(nodes: list[tuple[NodeProto, list[Scope]]]) -> list[tuple[NodeProto, list[Scope]]]:
    """Converters leave nodes out of order, and runtimes take that."""
    makers = {name: i for i, (node, _) in enumerate(nodes) for name in node.output}
    needs = {
        i: [makers[name] for name in _reads(*entry) if name in makers]
        for i, entry in enumerate(nodes)
    }
    if all(maker < i for i, makers_of in needs.items() for maker in makers_of):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]][0]
        raise Error(f"the {node.op_type} that gives {node.output[0]!r} depends on itself") from None


def _fill(graph: GraphProto, scope: Scope, file: ModelFile, large: list[ValueInfoProto]) -> None:
    """Copies the scope without its weights, which would take longer than all the inference."""
    inputs = set(scope.inputs)
    graph.input.extend(_unsized(given) for given in scope.proto.input if given.name in inputs)
    graph.output.extend(_unsized(given, rank=False) for given in scope.proto.output)
    for name, tensor in scope.tensors.items():
        if tensor.data_type not in DTYPES or min(tensor.dims, default=0) < 0:
            raise Error(f"the tensor {name!r} has no valid type")
        if math.prod(tensor.dims) <= MOST_ELEMENTS:
            graph.initializer.add().CopyFrom(file.loaded(tensor))
            graph.initializer[-1].name = name
        else:
            known = helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            (large if scope.proto is file.proto.graph else graph.value_info).append(known)
    noted = {given.name: given for given in (*scope.proto.value_info, *scope.proto.output)}
    for node, bodies in scope.nodes:
        copy = graph.node.add()
        copy.CopyFrom(node)
        for inner, body in zip(subgraphs(copy), bodies, strict=True):
            inner.Clear()
            _fill(inner, body, file, large)
        if node.domain not in STANDARD_DOMAINS:
            graph.value_info.extend(_unsized(noted[name]) for name in node.output if name in noted)


def _unsized(given: ValueInfoProto, rank: bool = True) -> ValueInfoProto:
    copy = ValueInfoProto(name=given.name, type=given.type if given.HasField("type") else None)
    if copy.type.HasField("tensor_type") and not rank:
        copy.type.tensor_type.ClearField("shape")
    for size in copy.type.tensor_type.shape.dim:
        size.Clear()
    return copy


def _name_sizes(graph: GraphProto, main: Scope) -> set[str]:
    """Gives the main graph's inputs their sizes, with a symbol of its own for each that varies."""
    symbols = Names()
    declared = ChainMap(
        {given.name: given for given in main.proto.input},
        {
            sparse.values.name: helper.make_tensor_value_info(
                sparse.values.name, sparse.values.data_type, sparse.dims
            )
            for sparse in main.proto.sparse_initializer
        },
    )
    del graph.input[:]
    graph.input.extend(declared[name] for name in dict.fromkeys([*main.inputs, *main.defaults]))
    for given in graph.input:
        for size in given.type.tensor_type.shape.dim:
            if not is_number(size):
                size.dim_param = symbols.add(identifier(str(size.dim_param), "size"))
    return symbols.taken


def _note_types(scope: Scope, graph: GraphProto) -> None:
    for given in (*graph.output, *graph.value_info, *graph.input):
        scope.types[given.name] = given.type
    for (_, bodies), node in zip(scope.nodes, graph.node, strict=True):
        for body, inner in zip(bodies, subgraphs(node) if bodies else (), strict=True):
            _note_types(body, inner)


class _Doubter:
    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._trusted = trusted_functions(file.proto.functions)
        self._own = {(each.domain, each.name) for each in file.proto.functions}

    def forget(
        self,
        scope: Scope,
        tensors: ChainMap[str, TensorProto],
        types: ChainMap[str, TypeProto],
        doubted: dict[str, bool],
    ) -> list[bool]:
        """The doubtful sizes, and all that were inferred from them. `doubted` says of each such
        value whether its rank is in doubt too. Gives the same of the scope's doubted outputs."""
        tensors, types = tensors.new_child(scope.tensors), types.new_child(scope.types)
        doubted = dict(doubted)
        for node, bodies in scope.nodes:
            doubts = [doubted[name] for name in _reads(node, bodies) if name in doubted]
            doubts += self._doubts(node, (self._operand(n, tensors, types) for n in node.input))
            for body in bodies:
                own = dict.fromkeys(body.inputs if doubts else (), any(doubts))
                _forget_sizes(body, own)
                doubts += self.forget(body, tensors, types, doubted | own)
            if doubts:
                found = dict.fromkeys(filter(None, node.output), any(doubts))
                _forget_sizes(scope, found)
                doubted |= found
        return [doubted[output.name] for output in scope.proto.output if output.name in doubted]

    def _doubts(self, node: NodeProto, operands: Iterator[Operand]) -> list[bool]:
        """Empty if the node has no doubts of its own."""
        if node.domain not in STANDARD_DOMAINS:
            is_trusted = (node.domain, node.op_type, node.overload) in self._trusted
            return [] if is_trusted else [(node.domain, node.op_type) in self._own]
        if node.op_type in TRUSTED:
            return []
        given = list(operands)
        is_doubtful = has_doubtful_sizes(node, given, self._file.opset)
        return [has_doubtful_rank(node, given)] * is_doubtful

    def _operand(
        self, name: str, tensors: ChainMap[str, TensorProto], types: ChainMap[str, TypeProto]
    ) -> Operand:
        if name not in tensors:
            return Operand(types.get(name, TypeProto()), None)
        tensor = tensors[name]
        type_ = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if math.prod(tensor.dims) > MOST_ELEMENTS:
            return Operand(type_, None)
        return Operand(type_, elements_of(loaded_array(self._file, name, tensor)))


def _forget_sizes(scope: Scope, values: dict[str, bool]) -> None:
    for name in values.keys() & scope.types.keys():
        scope.types[name] = _unsized(ValueInfoProto(type=scope.types[name]), not values[name]).type


def loaded_array(file: ModelFile, name: str, tensor: TensorProto) -> Any:
    try:
        return numpy_helper.to_array(file.loaded(tensor))
    except ValueError as error:
        raise Error(f"the tensor {name!r} is damaged: {first_line(error)}") from error
