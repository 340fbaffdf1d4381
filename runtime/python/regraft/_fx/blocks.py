"""Gives each call of a repeated block a body of its own in Dynamo's graph.

Dynamo has either traced the call, and marked its nodes, or has left one node for it, as the twin
of a call that it has traced. Both become `wrap(body, *operands)`, and twins share their body.
"""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from regraft._compat import private
from regraft._compat.modes import Modes
from regraft._fx.nodes import example, is_dense, module_of, placeholders, storage

BLOCK = "regraft_block"
"""The key of a node's meta that holds its `BlockCall` or `Twin`."""


class Unfit(Exception):
    """A block cannot be traced apart from the rest of its graph."""


@dataclass(eq=False)
class BlockCall:
    path: str
    """The block's name in the model."""
    modes: Modes
    results: list[Node] = field(default_factory=list)
    """Those of its nodes that it returns, if it has twins."""


@dataclass(eq=False)
class Twin:
    path: str
    prototype: BlockCall
    given: list[Node]
    """For each argument of its node, the prototype's."""
    parameters: Mapping[int, torch.Tensor]
    """By the id of the prototype's. They are no inputs of Dynamo's graph."""


def twin(*given: object) -> Any:
    """It only stands as a target."""


@dataclass(frozen=True)
class Site:
    """What a `wrap` node knows of its block."""

    path: str
    traced_path: str
    """That of the block from which its body was traced."""
    modes: Modes


def site_of(node: Node) -> Site | None:
    return node.meta.get(BLOCK) if node.target is torch.ops.higher_order.wrap else None


def outline(graph: GraphModule, inputs: Sequence[object]) -> tuple[GraphModule, list[torch.Tensor]]:
    """Gives a new graph, and the parameters that it takes after the inputs."""
    marks = {node: node.meta.pop(BLOCK) for node in graph.graph.nodes if BLOCK in node.meta}
    if not marks:
        return graph, []
    outliner = _Outliner(graph, inputs, marks)
    return outliner.build(), outliner.further


@dataclass
class _Body:
    module: GraphModule
    name: str
    nodes: list[Node]
    operands: list[Node]
    results: list[Node]


class _Outliner:
    def __init__(
        self, graph: GraphModule, inputs: Sequence[object], marks: dict[Node, Any]
    ) -> None:
        self._old, self._new = graph, Graph()
        self._copies: dict[Node, Node] = {}
        self._given = dict(zip(placeholders(graph), inputs, strict=True))
        self._symbols = [node for node in self._given if isinstance(example(node), torch.SymInt)]
        self._inputs: dict[int, Node] = {}
        """The new graph's, by the id of the value."""
        self.further: list[torch.Tensor] = []
        self._twins = {node: mark for node, mark in marks.items() if isinstance(mark, Twin)}
        spans, wanted = defaultdict(list), defaultdict[BlockCall, set[Node]](set)
        for node, mark in marks.items():
            if node in self._twins:
                call = mark.prototype
                wanted[call] |= {call.results[item.args[1]] for item in node.users if item.users}
            elif isinstance(mark, BlockCall):
                spans[mark].append(node)
        self._bodies: dict[BlockCall, _Body] = {}
        for call, span in spans.items():
            if body := self._body(span, wanted.get(call, set())):
                self._bodies[call] = body
        if wanted.keys() - self._bodies.keys():
            raise Unfit("a block shares memory or numbers with the code around it")

    def _body(self, span: list[Node], wanted: set[Node]) -> _Body | None:
        """Sizes that follow from none of its tensors stay outside, where others may use them."""
        own: dict[Node, None] = {}
        for node in span:
            if not isinstance(example(node), torch.SymInt) or own.keys() & node.all_input_nodes:
                own[node] = None
        used = (operand for node in own for operand in node.all_input_nodes if operand not in own)
        operands = list(dict.fromkeys([*used, *self._symbols]))
        results = [node for node in own if node in wanted or node.users.keys() - own.keys()]
        later = (user > [*own][-1] for node in results for user in node.users if user not in own)
        if not (results and wanted <= own.keys() and all(later) and _are_apart(operands, results)):
            return None
        graph = Graph()
        copies = {node: graph.placeholder(f"operand_{i}") for i, node in enumerate(operands)}
        for node, copy in copies.items():
            copy.meta["example_value"] = example(node)
        for node in own:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results))
        name = f"regraft_block_{len(self._bodies)}"
        return _Body(module_of(graph, self._old), name, list(own), operands, results)

    def build(self) -> GraphModule:
        for node, value in self._given.items():
            self._copies[node] = self._inputs[id(value)] = self._new.node_copy(node)
        self._last_input = next(iter(reversed(self._new.nodes)), None)
        ends = {body.nodes[-1]: call for call, body in self._bodies.items()}
        inner = {node for body in self._bodies.values() for node in body.nodes}
        inner |= {item for node in self._twins for item in node.users}
        for node in self._old.graph.nodes:
            if node in ends:
                self._add_traced(ends[node])
            elif node in self._twins:
                self._add_twin(node, self._twins[node])
            elif node not in inner and node not in self._copies:
                self._copies[node] = self._new.node_copy(node, self._copies.__getitem__)
        bodies = {body.name: body.module for body in self._bodies.values()}
        held = (str(node.target) for node in self._new.find_nodes(op="get_attr"))
        root = {name: bodies.get(name) or operator.attrgetter(name)(self._old) for name in held}
        return module_of(self._new, root)

    def _add_traced(self, call: BlockCall) -> None:
        body = self._bodies[call]
        operands = [self._copies[operand] for operand in body.operands]
        self._add(body, Site(call.path, call.path, call.modes), operands, body.results)

    def _add_twin(self, node: Node, mark: Twin) -> None:
        call, body = mark.prototype, self._bodies[mark.prototype]
        own = dict(zip(mark.given, node.args, strict=True))
        operands = []
        for operand in body.operands:
            if (parameter := mark.parameters.get(id(self._given.get(operand)))) is not None:
                operands.append(self._input(parameter, operand))
            else:
                operands.append(self._copies[own.get(operand, operand)])  # type: ignore[index]
        items = {call.results[item.args[1]]: item for item in node.users}  # type: ignore[index]
        results = [items.get(result, result) for result in body.results]
        self._add(body, Site(mark.path, call.path, call.modes), operands, results)

    def _input(self, parameter: torch.Tensor, like: Node) -> Node:
        if id(parameter) not in self._inputs:
            with self._new.inserting_after(self._last_input):
                made = self._last_input = self._new.placeholder(f"parameter_{len(self.further)}")
            made.meta["example_value"] = example(like)
            self._inputs[id(parameter)] = made
            self.further.append(parameter)
        return self._inputs[id(parameter)]

    def _add(self, body: _Body, site: Site, operands: list[Node], results: list[Node]) -> None:
        held = self._new.get_attr(body.name)
        call = self._new.call_function(torch.ops.higher_order.wrap, (held, *operands))
        call.meta.update({BLOCK: site, "example_value": tuple(map(example, results))})
        for position, result in enumerate(results):
            item = self._new.call_function(operator.getitem, (call, position))
            item.meta["example_value"] = example(result)
            self._copies.setdefault(result, item)


def _are_apart(operands: list[Node], results: list[Node]) -> bool:
    """Whether a function from new tensors to new tensors can stand for the block."""
    given, made = list(map(example, operands)), list(map(example, results))
    if not all(isinstance(value, torch.Tensor | torch.SymInt) for value in given):
        return False
    if not all(map(is_dense, made)):
        return False
    differentiable = [t for t in (*given, *made) if is_dense(t) and t.requires_grad]
    storages = set(map(storage, results)) - set(map(storage, operands))
    return len(storages) == len(results) and all(
        private.statically_known_true(tensor.storage_offset() == 0) for tensor in differentiable
    )
