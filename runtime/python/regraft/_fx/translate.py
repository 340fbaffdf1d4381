"""Turns AOTAutograd's forward and backward graphs into one step graph."""

import contextlib
import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch
from torch.fx import GraphModule, Node

from regraft._compat import private
from regraft._fx.guards import device_of
from regraft._fx.importer import FxImporter
from regraft._fx.replays import unwrap_draws
from regraft._fx.writer import Call, GraphWriter, Source, Types
from regraft._ir.terms import GraphName, Value, Word
from regraft._support.errors import Unsupported
from regraft._support.installation import PACKAGE

_LARGEST_INLINE_CONSTANT = 256


@dataclass(frozen=True)
class Names:
    """What the model calls the things in one graph."""

    parameters: Mapping[int, str]
    """By position among the graph's inputs, in the model's own order."""
    modules: Mapping[int, str]
    """By the module's id."""
    inputs: Sequence[str]
    frozen: Collection[str]


@dataclass
class Step:
    """A graph, with those nested in it, and how its inputs and outputs relate to AOTAutograd's."""

    name: str
    stage: str
    graphs: list[GraphWriter] = field(default_factory=list)
    declarations: dict[str, None] = field(default_factory=dict)
    types: Types = field(default_factory=Types)
    sources: list[int] = field(default_factory=list)
    """For each input of forward, its position among the arguments and then the constants."""
    constants: list[torch.Tensor] = field(default_factory=list)
    """Those too large to stand in the graph."""
    gradients: list[int] = field(default_factory=list)
    """For each `grad` line, the position of its target among the arguments."""
    origins: dict[object, Node] = field(default_factory=dict)
    """At the forward stage, the traced node behind each `id` tag."""

    def source(self) -> Source:
        return Source(self.graphs, self.declarations)


def rule_tags(node: Node) -> dict[str, object]:
    """What rules of the forward stage have tagged it with. Tracing passes `custom` on."""
    return dict(node.meta.get("custom", {}).get("regraft", {}))


def set_rule_tags(node: Node, tags: Mapping[str, object]) -> None:
    own = {name: tag for name, tag in tags.items() if name not in ("id", "module", "source")}
    if own != rule_tags(node):
        node.meta["custom"] = {**node.meta.get("custom", {}), "regraft": own}


def example(node: object) -> Any:
    """What Dynamo traced for it."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def placeholders(graph: GraphModule) -> list[Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def outputs(graph: GraphModule) -> list[Any]:
    returned = graph.graph.output_node().args[0]
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def translate(
    name: str,
    names: Names,
    is_standard: Callable[[str], bool],
    forward: GraphModule,
    backward: GraphModule | None = None,
    output_count: int | None = None,
    stage: str = "step",
) -> Step:
    """Forward returns `output_count` outputs and then what backward takes before its tangents."""
    step = Step(name, stage)
    if backward is not None:
        unwrap_draws(forward, backward)
    body = _Body(step, name, names, is_standard)
    arguments = placeholders(forward)
    if len(arguments) != len(names.inputs):
        raise Unsupported("AOTAutograd changed the graph's inputs, as some are aliased or wrapped")
    step.sources = [
        *names.parameters,
        *(i for i in range(len(arguments)) if i not in names.parameters),
    ]
    for position in step.sources:
        node = arguments[position]
        if position in names.parameters:
            body.add_parameter(node, names.parameters[position])
        else:
            body.add_input(node, names.inputs[position])
    body.add_constants(forward, backward)
    body.add_calls(forward)
    returned = outputs(forward)
    body.add_return(returned[:output_count])

    if backward is not None:
        body.writer.add(Call("backward"))
        saved = {node.name: node for node in returned[output_count:]}
        for node in placeholders(backward):
            if node.name in saved:
                body.values[node] = body.values[saved[node.name]]
            elif node.name.startswith("tangents"):
                body.add_input(node, "tangent")
            else:
                raise Unsupported(f"backward takes {node.name}, which forward does not give")
        body.add_calls(backward)
        for position, gradient in enumerate(outputs(backward)):
            if gradient is not None:
                target = body.values[arguments[position]]
                body.writer.add(Call("grad", [target, body.values[gradient]]))
                step.gradients.append(position)
    step.graphs.append(body.writer)
    return step


class _Body(FxImporter):
    """One graph of the file."""

    def __init__(self, step: Step, name: str, names: Names, is_standard: Callable[[str], bool]):
        writer = GraphWriter(name, step.stage, exact_strides=True)
        super().__init__(writer, step.types, step.declarations, is_standard)
        self._step, self._name, self._names = step, name, names

    def add_parameter(self, node: Node, name: str) -> None:
        type = self.types.of(node.meta["val"])
        self.values[node] = self.writer.add_parameter(name, type, name not in self._names.frozen)

    def add_input(self, node: Node, stem: str) -> None:
        types = [self.types.of(node.meta.get("val"))]
        self.values[node] = self.writer.add(Call("input"), stem, types, rule_tags(node))[0]

    def add_constants(self, *graphs: GraphModule | None) -> None:
        """Large constants become inputs of forward, also those that only backward uses."""
        for graph in filter(None, graphs):
            for node in graph.graph.find_nodes(op="get_attr"):
                held = operator.attrgetter(node.target)(graph)
                if isinstance(held, torch.Tensor) and not _fits_inline(held):
                    self._step.sources.append(len(self._step.sources))
                    self._step.constants.append(held)
                    types = [self.types.of(held)]
                    self.values[node] = self.writer.add(Call("input"), "constant", types)[0]

    def add_calls(self, graph: GraphModule) -> None:
        nodes = [node for node in graph.graph.nodes if node.op in ("call_function", "get_attr")]
        for device, region in itertools.groupby(nodes, device_of):
            with self._guard(device):
                for node in region:
                    if node.target is torch.sym_sum:
                        self._add_sum(node)
                    elif node.op == "call_function":
                        self.add_call(
                            node, {} if node.target is operator.getitem else self._origin(node)
                        )
                    elif node not in self.values:
                        self.values[node] = self._attribute(operator.attrgetter(node.target)(graph))

    @contextlib.contextmanager
    def _guard(self, device: int | None) -> Iterator[None]:
        if device is not None:
            before = self.writer.add(Call("device.enter", [device]), "before", [Word("int")])
        yield
        if device is not None:
            self.writer.add(Call("device.restore", before))

    def add_return(self, returned: Sequence[object]) -> None:
        self.writer.add_return(self.term(returned))

    def _attribute(self, held: object) -> Value | GraphName:
        if isinstance(held, GraphModule):
            name = f"{self._name}_body{len(self._step.graphs)}"
            nested = _Body(self._step, name, self._names, self._is_standard)
            for node in placeholders(held):
                nested.add_input(node, "operand")
            nested.add_calls(held)
            nested.add_return(outputs(held))
            self._step.graphs.append(nested.writer)
            return GraphName(name)
        if not isinstance(held, torch.Tensor) or not _fits_inline(held):
            raise Unsupported(f"a graph file cannot hold this {type(held).__name__} as a constant")
        with private.real_tensors():
            elements = held.flatten().tolist()
        types = [self.types.of(held)]
        return self.writer.add(Call("constant", [elements]), "constant", types)[0]

    def _add_sum(self, node: Node) -> None:
        arguments = self.term(node.args)
        total, *rest = arguments[0] if isinstance(arguments[0], list) else arguments
        for term in rest:
            types = [self.types.of(node.meta["val"] if term is rest[-1] else -1)]
            (total,) = self.writer.add(Call("sym.add", [total, term]), "add", types)
        self.values[node] = total

    def _origin(self, node: Node) -> dict[str, object]:
        known = [
            self._names.modules[i] for i in private.module_ids(node) if i in self._names.modules
        ]
        frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
        lines = [f"{PurePath(file).name}:{line}" for file, line in frames if not is_plumbing(file)]
        tags: dict[str, object] = {
            **rule_tags(node),
            "module": known[-1] if known else "",
            "source": lines[-1] if lines else "",
        }
        if self._step.stage == "forward":
            tags["id"] = len(self._step.origins) + 1
            self._step.origins[tags["id"]] = node
        return tags


def _fits_inline(tensor: torch.Tensor) -> bool:
    simple = not private.is_fake(tensor) and not tensor.is_complex() and tensor.is_contiguous()
    return simple and tensor.numel() <= _LARGEST_INLINE_CONSTANT


def is_plumbing(file: str) -> bool:
    """Whether the file is PyTorch's or ours, rather than the model's."""
    return file.startswith((f"{PurePath(torch.__file__).parent}/", f"{PACKAGE}/"))
