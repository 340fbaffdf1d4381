"""The way in from FX: calls of ATen operators become the engine's."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from regraft._compat import private
from regraft._compat.literals import to_literal
from regraft._compat.signatures import declaration, operator_name
from regraft._fx.calls import SYM_OPERATORS
from regraft._fx.replays import RANDOM_OPERATORS, resume
from regraft._fx.writer import Call, GraphWriter, Type, Types
from regraft._support.errors import Unsupported


class _Form(NamedTuple):
    op: str
    types: list[Type]
    is_single: bool
    lengths: dict[str, int | None]


class FxImporter:
    """Subclasses say what a graph's inputs and outputs are."""

    def __init__(
        self,
        writer: GraphWriter,
        types: Types,
        declarations: dict[str, None],
        is_standard: Callable[[str], bool],
    ) -> None:
        self.writer, self.types = writer, types
        self._declarations, self._is_standard = declarations, is_standard
        self.values: dict[Node, Any] = {}
        """A list for a call with several results."""
        self._forms: dict[Node, _Form] = {}

    def add_call(self, node: Node, tags: Mapping[str, object], stem: str | None = None) -> None:
        """Raises `Unsupported` for one that a graph file cannot hold."""
        if node.target is operator.getitem:
            results, index = self.term(node.args)
            self.values[node] = results[index]
            return
        op, types, is_single, lengths = self._forms.get(node) or self._form(node)

        def full(name: str, argument: object) -> Any:
            """A schema such as `int[2] stride` lets one number stand for a list."""
            given, length = self.term(argument), lengths.get(name)
            return [given] * length if length and not isinstance(given, list | None) else given

        names = iter(lengths)
        positional = [full(next(names, ""), argument) for argument in node.args]
        call = Call(op, positional, {name: full(name, arg) for name, arg in node.kwargs.items()})
        made = self.writer.add(call, stem or op.split(".")[1], types, tags)
        self.values[node] = made[0] if is_single else made

    def _form(self, node: Node) -> _Form:
        """A block's nodes are added once for each of its calls."""
        target, traced = node.target, node.meta.get("val")
        op = self._operator(target)
        schema = private.schema(target) if isinstance(target, private.Operator) else None
        nothing = target is resume or (schema is not None and not schema.returns)
        results = [] if nothing else traced if isinstance(traced, list | tuple) else None
        types = [self.types.of(result) for result in ([traced] if results is None else results)]
        lengths = {f.name: private.fixed_length(f) for f in (schema.arguments if schema else ())}
        return self._forms.setdefault(node, _Form(op, types, results is None, lengths))

    def term(self, argument: object) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(self.term, argument))
        return self.values[argument] if isinstance(argument, Node) else to_literal(argument)

    def _operator(self, target: object) -> str:
        if isinstance(target, private.Operator):
            if not self._is_standard(name := operator_name(target)):
                self._declarations[declaration(target)] = None
            return name
        if target is torch.ops.higher_order.cond:
            return "control.cond"
        if target in RANDOM_OPERATORS:
            return RANDOM_OPERATORS[target]
        if target in SYM_OPERATORS:
            return f"sym.{SYM_OPERATORS[target]}"
        raise Unsupported(f"the runtime cannot run {getattr(target, '__name__', target)}")
