"""Turns AOTAutograd's forward and backward graphs into one step graph, with each block's
calls in the place of the operator that stood for them."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from regraft._compat import aot, private
from regraft._fx.guards import device_of
from regraft._fx.importer import FxImporter
from regraft._fx.nodes import is_small_constant, outputs, placeholders, rule_tags
from regraft._fx.replays import unwrap_draws
from regraft._fx.stamps import BACKWARD, FORWARD, Stamp, Stamps, shared_gradients
from regraft._fx.step import Names, Step
from regraft._fx.tangents import orders_of_tangents, sources_of_gradients
from regraft._fx.writer import Call, GraphWriter, Source
from regraft._ir.terms import GraphName, Value, Word
from regraft._support.errors import Unsupported

_Saved = Mapping[str, Any]
"""By the names that forward and backward both give them."""


def translate(
    name: str,
    names: Names,
    is_standard: Callable[[str], bool],
    halves: aot.Halves,
    stamps: Stamps | None = None,
    stage: str = "step",
    to_caller: Sequence[int] = (),
) -> Step:
    stamps = stamps or Stamps()
    step = Step(name, Source(), epilogue=halves.epilogue, differentiable=halves.differentiable)
    blocks = {id(stamp.halves): stamp.halves for stamp in stamps.stamps}.values()
    trained = [(h.forward, h.backward) for h in (halves, *blocks) if h.backward is not None]
    for forward, backward in trained:
        unwrap_draws(forward, backward)
    body = _Body(step, name, names, is_standard, stage)
    positions = body.add_inputs(halves, stamps)
    body.add_constants(*(graph for h in (halves, *blocks) for graph in (h.forward, h.backward)))
    results, saved = body.add_forward(halves)
    body.writer.add_return(results, to_caller)
    if halves.backward is not None:
        body.writer.add(Call("backward"))
        tangents = [body.add_input(node, "tangent") for node in aot.tangents_of(halves.backward)]
        gradients = body.add_backward(halves.backward, saved, tangents)
        found = dict(zip(positions, gradients, strict=False))
        for bundle in filter(None, gradients[len(positions) :]):
            found |= bundle
        step.gradients = sorted(i for i, gradient in found.items() if gradient is not None)
        for position in step.gradients:
            body.writer.add(Call("grad", [body.inputs[position], found[position]]))
        step.tangent_orders = orders_of_tangents(halves.backward)
        step.gradient_sources = sources_of_gradients(body.writer)
    step.source.graphs.append(body.writer)
    return step


class _Body(FxImporter):
    """One graph of the file."""

    def __init__(
        self,
        step: Step,
        name: str,
        names: Names,
        is_standard: Callable[[str], bool],
        stage: str,
    ) -> None:
        writer = GraphWriter(name, stage, exact_strides=True)
        super().__init__(writer, step.types, step.source.declarations, is_standard)
        self._step, self._name, self._names, self._stage = step, name, names, stage
        self.inputs: dict[int, Value] = {}
        """By their positions among the arguments."""
        self._stamps: Sequence[Stamp] = ()
        self._stamp: Stamp | None = None
        """The one whose calls are being added."""

    def add_inputs(self, halves: aot.Halves, stamps: Stamps) -> Sequence[int]:
        """Gives the positions of those that forward takes, before one for each stamp."""
        names, taken, self._stamps = self._names, placeholders(halves.forward), stamps.stamps
        positions = range(len(names.inputs)) if stamps.positions is None else stamps.positions
        if len(taken) != len(positions) + len(self._stamps):
            raise Unsupported(
                "AOTAutograd changed the graph's inputs, as some are aliased or wrapped"
            )
        nodes = dict(zip(positions, taken, strict=False))
        for stamp in self._stamps:
            operands = placeholders(stamp.halves.forward)
            nodes |= {position: operands[i] for i, position in stamp.own.items()}
        self._step.sources = [*names.parameters, *sorted(nodes.keys() - names.parameters.keys())]
        for position in self._step.sources:
            node = nodes[position]
            if (name := names.parameters.get(position)) is None:
                rests = position in names.lasting and position not in halves.epilogue.written
                self.inputs[position] = self.add_input(node, names.inputs[position], rests)
            else:
                type, learns = self.types.of(node.meta["val"]), name not in names.frozen
                self.inputs[position] = self.writer.add_parameter(name, type, learns)
        self.values |= dict.fromkeys(taken)
        self.values |= {nodes[position]: self.inputs[position] for position in positions}
        return positions

    def add_input(self, node: Node, stem: str, frozen: bool = False) -> Value:
        types = [self.types.of(node.meta.get("val"))]
        return self.writer.add(Call("input"), stem, types, rule_tags(node) | {"frozen": frozen})[0]

    def add_forward(self, halves: aot.Halves) -> tuple[list[Any], _Saved]:
        """Gives its results, and what it keeps for backward."""
        self.add_calls(halves.forward)
        returned = outputs(halves.forward)
        kept = () if halves.backward is None else returned[halves.output_count :]
        saved = {node.name: self.values[node] for node in kept}
        return self.term(returned[: halves.output_count]), saved

    def add_backward(self, backward: GraphModule, saved: _Saved, tangents: list[Any]) -> list[Any]:
        """Gives the gradient of each of forward's inputs, or None."""
        own = dict(zip(aot.tangents_of(backward), tangents, strict=True))
        for node in placeholders(backward):
            if node not in own and node.name not in saved:
                raise Unsupported(f"backward takes {node.name}, which forward does not give")
            self.values[node] = own[node] if node in own else saved[node.name]
        self.add_calls(backward)
        return self.term(outputs(backward))  # type: ignore[no-any-return]

    def _stamp_forward(self, number: int, tensors: list[Any], sizes: list[Any]) -> list[Any]:
        stamp = self._stamp = self._stamps[number]
        operands = placeholders(stamp.halves.forward)
        self.values |= {operands[i]: self.inputs[position] for i, position in stamp.own.items()}
        for node in stamp.others().values():
            given = tensors if isinstance(node.meta.get("val"), torch.Tensor) else sizes
            self.values[node] = given.pop(0)
        results, saved = self.add_forward(stamp.halves)
        self._stamp = None
        return [*results, saved]

    def _stamp_backward(self, number: int, saved: _Saved, tangents: list[Any]) -> list[Any]:
        stamp = self._stamp = self._stamps[number]
        assert stamp.halves.backward is not None
        gradients = self.add_backward(stamp.halves.backward, saved, tangents)
        self._stamp = None
        own = {position: gradients[i] for i, position in stamp.own.items()}
        return [*(gradients[i] for i in shared_gradients(stamp)), own]

    def add_constants(self, *graphs: GraphModule | None) -> None:
        """Large constants become inputs of forward, also those that only backward uses."""
        for graph in filter(None, graphs):
            for node in graph.graph.find_nodes(op="get_attr"):
                held = operator.attrgetter(node.target)(graph)
                if isinstance(held, torch.Tensor) and not is_small_constant(held):
                    self._step.sources.append(len(self._step.sources))
                    self._step.constants.append(held)
                    types, tags = [self.types.of(held)], {"frozen": True}
                    self.values[node] = self.writer.add(Call("input"), "constant", types, tags)[0]

    def add_calls(self, graph: GraphModule) -> None:
        nodes = [node for node in graph.graph.nodes if node.op in ("call_function", "get_attr")]
        for device, region in itertools.groupby(nodes, device_of):
            with self._guard(device):
                for node in region:
                    if node.target is torch.sym_sum:
                        self._add_sum(node)
                    elif node.target is FORWARD:
                        self.values[node] = self._stamp_forward(*self.term(node.args))
                    elif node.target is BACKWARD:
                        self.values[node] = self._stamp_backward(*self.term(node.args))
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

    def _attribute(self, held: object) -> Value | GraphName:
        if isinstance(held, GraphModule):
            name = f"{self._name}_body{len(self._step.source.graphs)}"
            nested = _Body(self._step, name, self._names, self._is_standard, self._stage)
            nested.values |= {n: nested.add_input(n, "operand") for n in placeholders(held)}
            nested.add_calls(held)
            nested.writer.add_return(nested.term(outputs(held)))
            self._step.source.graphs.append(nested.writer)
            return GraphName(name)
        if not isinstance(held, torch.Tensor) or not is_small_constant(held):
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
        tags: dict[str, object] = {**rule_tags(node), **self._names.origins(node)}
        module, stamp = str(tags["module"]), self._stamp
        if stamp is not None and f"{module}.".startswith(f"{stamp.traced_path}."):
            tags["module"] = stamp.path + module.removeprefix(stamp.traced_path)
        if self._stage == "forward":
            tags["id"] = len(self._step.origins) + 1
            self._step.origins[tags["id"]] = node
        return tags
