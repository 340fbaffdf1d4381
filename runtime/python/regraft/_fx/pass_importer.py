"""For an FX pass: turns any FX graph of ATen operators into one of the engine's.

A call that a file cannot express becomes one that may read, write and alias all its operands.
"""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from regraft._compat import private
from regraft._compat.signatures import operator_name
from regraft._engine import Module, Rules
from regraft._fx.calls import SYM_OPERATORS
from regraft._fx.importer import FxImporter
from regraft._fx.writer import Call, GraphWriter, Misfit, Source, Type, Types
from regraft._ir.terms import Value, Word
from regraft._support.errors import Unsupported

NAME = "main"
OPAQUE, VIEW = "fx.call", "fx.view"
_DECLARATIONS = [
    f"op {OPAQUE}(str target, Any(a!)[] operands) -> Any(a)",
    f"op {VIEW}(Any(a) of) -> Any(a) is effect(fx)",
]
STAND_IN = "stands_for_operand"
"""The tag of a copy that the FX graph does not have."""
_OBJECT = Word("object")


class Weights(NamedTuple):
    """What a graph's module holds, by the targets of its nodes."""

    parameters: Mapping[str, str] = {}
    """With their names."""
    buffers: Collection[str] = ()
    """With its constant tensors."""


def traced(node: Node) -> Any:
    if "val" in node.meta or node.op != "get_attr" or node.graph.owning_module is None:
        return node.meta.get("val")
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def first_untraced(graph: Graph) -> Node | None:
    """A call that shows the graph not to be one of ATen operators with known types."""
    node: Node
    for node in graph.nodes:
        is_call = node.op.startswith("call_")
        unknown = is_call and "val" not in node.meta and bool(node.users)
        if unknown or (is_call and private.switches_mode(node.target)):
            return node
    return None


def operands(node: Node) -> list[Node]:
    """One for each use."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def read(graph: Graph, weights: Weights, rules: Rules) -> tuple["PassImporter", Module]:
    """An operator that does not fit its dialect's signature, as in another version of PyTorch, is
    opaque too."""
    misfits: set[object] = set()
    while True:
        importer = PassImporter(graph, weights, rules.is_standard, misfits)
        try:
            return importer, importer.source.module(rules)
        except Misfit as misfit:
            position: Any = misfit.tags["id"]
            if (target := importer.nodes[position - 1].target) in misfits:
                raise
            misfits.add(target)


class PassImporter(FxImporter):
    """Each line has the position of its FX node as its `id`."""

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        is_standard: Callable[[str], bool],
        misfits: Collection[object],
    ) -> None:
        writer = GraphWriter(NAME, exact_strides=True)
        super().__init__(writer, Types(), dict.fromkeys(_DECLARATIONS), is_standard)
        self.nodes = list(graph.nodes)
        self._weights, self._misfits = weights, misfits
        self._owners: dict[object, Value] = {}
        for position, node in enumerate(self.nodes, 1):
            path = private.module_path(node)
            self._add(node, {"id": position, **({"module": path} if path else {})})
        self.source = Source([self.writer])
        self.source.declarations = self._declarations

    def _add(self, node: Node, tags: dict[str, object]) -> None:
        given = [self.values.get(operand) for operand in operands(node)]
        if node.op == "output":
            self.writer.add(Call("return", [given]), tags=tags)
        elif node.op in ("placeholder", "get_attr"):
            self._add_input(node, tags)
        elif node.target is operator.getitem and isinstance(given[0], list):
            self.add_call(node, tags)
        elif node.target is torch.ops.aten.detach.default:
            # The graph may yet be differentiated, which rules of the step stage rule out.
            self._define(node, Call(VIEW, given), tags)
        else:
            with contextlib.suppress(Unsupported):
                if self._is_expressible(node):
                    with self._sparing_statistics(node):
                        return self.add_call(node, tags, node.name)
            self._define(node, Call(OPAQUE, [node.name, given]), tags)
        return None

    @contextlib.contextmanager
    def _sparing_statistics(self, node: Node) -> Iterator[None]:
        """A norm's signature says that it writes them, so no rule could remove one. If it does not
        train, it is handed copies."""
        is_at_rest = node.target is torch.ops.aten.batch_norm.default and node.args[5:6] == (False,)
        given = node.args[3:5] if is_at_rest else ()
        own = {each: self.values[each] for each in given if isinstance(each, Node)}
        for each, value in own.items():
            copy = Call("aten.clone", [value])
            (self.values[each],) = self.writer.add(copy, value.name, [value.type], {STAND_IN: True})
        try:
            yield
        finally:
            self.values |= own

    def _add_input(self, node: Node, tags: dict[str, object]) -> None:
        """The engine takes distinct inputs to be distinct storage."""
        held = traced(node)
        keys: list[object] = [(node.op, node.target)]
        if isinstance(held, torch.Tensor) and self._type(node) != _OBJECT:
            keys.append(private.storage_id(held))
        owner = next((self._owners[key] for key in keys if key in self._owners), None)
        name = self._weights.parameters.get(str(node.target))
        if owner is None and (name is not None or node.target in self._weights.buffers):
            is_trainable = getattr(held, "requires_grad", False)
            learns = is_trainable and torch.is_grad_enabled()
            tags |= {"frozen": not (learns if name is None else is_trainable), "learns": learns}
        first = Call("input") if name is None else Call("param", [name])
        self._define(node, first if owner is None else Call(VIEW, [owner]), tags)
        for key in keys:
            self._owners.setdefault(key, self.values[node])

    def _define(self, node: Node, operation: Call, tags: dict[str, object]) -> None:
        (self.values[node],) = self.writer.add(operation, node.name, [self._type(node)], tags)

    def _type(self, node: Node) -> Type:
        with contextlib.suppress(Unsupported):
            return self.types.of(traced(node)) or _OBJECT
        return _OBJECT

    def _is_expressible(self, node: Node) -> bool:
        target, result = node.target, traced(node)
        if target in self._misfits or any(self.values[n].type == _OBJECT for n in operands(node)):
            return False
        if not isinstance(target, private.Operator):
            return target in SYM_OPERATORS and isinstance(result, torch.SymInt | torch.SymBool)
        schema = private.schema(target)
        if node.is_impure() and not (schema.is_mutable or self._is_standard(operator_name(target))):
            return False  # its signature does not tell its effects
        if isinstance(result, list | tuple) or not schema.returns:
            return all(map(_takes_one_item, node.users))
        return result is not None


def _takes_one_item(user: Node) -> bool:
    return user.target is operator.getitem and isinstance(user.args[1], int)
