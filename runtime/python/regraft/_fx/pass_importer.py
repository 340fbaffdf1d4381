"""Turns any FX graph of ATen operators into one of the engine's.

A call that a file cannot express becomes one that may read, write and alias all its operands.
"""

import contextlib
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from regraft._compat import private
from regraft._compat.signatures import declaration, operator_name
from regraft._engine import Module, Rules
from regraft._fx.calls import SYM_OPERATORS, call_of
from regraft._fx.writer import Call, GraphWriter, Misfit, Source, Type, Types
from regraft._ir.terms import Value, Word
from regraft._support.errors import Unsupported

NAME = "main"
OPAQUE, VIEW = "fx.call", "fx.view"
_DECLARATIONS = [
    f"op {OPAQUE}(str target, Any(a!)[] operands) -> Any(a)",
    f"op {VIEW}(Any(a) of) -> Any(a) is effect(fx)",
]
_OBJECT = Word("object")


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


def read(graph: Graph, parameters: Mapping[str, str], rules: Rules) -> tuple["FxImporter", Module]:
    """An operator that does not fit its dialect's signature, as in another version of PyTorch, is
    opaque too."""
    misfits: set[object] = set()
    while True:
        importer = FxImporter(graph, parameters, rules.is_standard, misfits)
        try:
            return importer, importer.source.module(rules)
        except Misfit as misfit:
            position: Any = misfit.tags["id"]
            if (target := importer.nodes[position - 1].target) in misfits:
                raise
            misfits.add(target)


class FxImporter:
    """Each line has the position of its FX node as its `id`."""

    def __init__(
        self,
        graph: Graph,
        parameters: Mapping[str, str],
        is_standard: Callable[[str], bool],
        misfits: Collection[object],
    ) -> None:
        self.nodes = list(graph.nodes)
        self.types = Types()
        self.values: dict[Node, Value] = {}
        self.several: dict[Node, list[Value]] = {}
        self._writer = GraphWriter(NAME, exact_strides=True)
        self._parameters, self._is_standard, self._misfits = parameters, is_standard, misfits
        self._declarations = dict.fromkeys(_DECLARATIONS)
        self._owners: dict[object, Value] = {}
        for position, node in enumerate(self.nodes, 1):
            path = private.module_path(node)
            self._add(node, {"id": position, **({"module": path} if path else {})})
        self.source = Source([self._writer], self._declarations)

    def _add(self, node: Node, tags: dict[str, object]) -> None:
        given = [self.values.get(operand) for operand in operands(node)]
        if node.op == "output":
            self._writer.add(Call("return", [given]), tags=tags)
        elif node.op in ("placeholder", "get_attr"):
            self._add_input(node, tags)
        elif node.target is operator.getitem and node.args[0] in self.several:
            whole, index = node.args
            assert isinstance(whole, Node) and isinstance(index, int)
            self.values[node] = self.several[whole][index]
        elif node.target is torch.ops.aten.detach.default:
            # The graph may yet be differentiated, which rules of the step stage rule out.
            self._define(node, Call(VIEW, given), tags)
        else:
            with contextlib.suppress(Unsupported):
                return self._add_call(node, tags)
            self._define(node, Call(OPAQUE, [node.name, given]), tags)
        return None

    def _add_input(self, node: Node, tags: dict[str, object]) -> None:
        """The engine takes distinct inputs to be distinct storage."""
        held = traced(node)
        keys: list[object] = [(node.op, node.target)]
        if isinstance(held, torch.Tensor) and self._type(node) != _OBJECT:
            keys.append(private.storage_id(held))
        owner = next((self._owners[key] for key in keys if key in self._owners), None)
        name = self._parameters.get(str(node.target))
        first = Call("input") if name is None else Call("param", [name])
        self._define(node, first if owner is None else Call(VIEW, [owner]), tags)
        for key in keys:
            self._owners.setdefault(key, self.values[node])

    def _define(self, node: Node, operation: Call, tags: dict[str, object]) -> None:
        (self.values[node],) = self._writer.add(operation, node.name, [self._type(node)], tags)

    def _type(self, node: Node) -> Type:
        with contextlib.suppress(Unsupported):
            return self.types.of(traced(node)) or _OBJECT
        return _OBJECT

    def _add_call(self, node: Node, tags: dict[str, object]) -> None:
        target, result = node.target, traced(node)
        if target in self._misfits:
            raise Unsupported("it does not fit its signature")
        several = isinstance(result, list | tuple)
        if isinstance(target, private.Operator):
            op = operator_name(target)
            several = several or not private.schema(target).returns
            if not self._is_standard(op):
                if node.is_impure() and not private.schema(target).is_mutable:
                    raise Unsupported("its signature does not tell its effects")
                self._declarations[declaration(target)] = None
        elif target in SYM_OPERATORS and isinstance(result, torch.SymInt | torch.SymBool):
            op = f"sym.{SYM_OPERATORS[target]}"
        else:
            raise Unsupported("it is no operator")
        if result is None and not several:
            raise Unsupported("its type is not known")
        if several and not all(map(_takes_one_item, node.users)):
            raise Unsupported("its results are used together")
        types = [self.types.of(item) for item in ((result or ()) if several else [result])]
        made = self._writer.add(call_of(op, node, self._value), node.name, types, tags)
        if several:
            self.several[node] = made
        else:
            self.values[node] = made[0]

    def _value(self, operand: Node) -> Value:
        if self.values[operand].type == _OBJECT:
            raise Unsupported("an operand has no type")
        return self.values[operand]


def _takes_one_item(user: Node) -> bool:
    return user.target is operator.getitem and isinstance(user.args[1], int)
