"""Makes an FX graph agree with its rewritten graph. Nodes that no rule touched stay as they are."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node, map_arg

from regraft._compat import private
from regraft._compat.literals import from_term
from regraft._engine import spell
from regraft._fx.calls import fx_arguments, target_of
from regraft._fx.constants import constant_call
from regraft._fx.pass_importer import OPAQUE, STAND_IN, VIEW, PassImporter, operands, traced
from regraft._ir import terms
from regraft._ir.terms import values_in
from regraft._support.errors import Error

_INPUTS = ("param", "input")
_ORIGIN = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn", "custom", "seq_nr")


def check_editable(before: Sequence[terms.Node], after: Sequence[terms.Node]) -> None:
    """So that `PassExporter` does not fail halfway."""
    inputs = [node.results for node in before if node.op in _INPUTS]
    if inputs != [node.results for node in after if node.op in _INPUTS]:
        raise Error("an FX pass cannot change the type of an input: regraft.compile shards models")
    known = {node.op for node in before} | {"constant"}
    for line in (node for node in after if node.op == "constant"):
        constant_call(line)
    for op in sorted({node.op for node in after} - known):
        if target_of(op) is None:
            hint = ": regraft.compile shards models" if op.startswith("comm.") else ""
            raise Error(f"PyTorch has no operator {op}, so an FX graph cannot hold it{hint}")


class PassExporter:
    def __init__(
        self,
        graph: Graph,
        importer: PassImporter,
        before: Sequence[terms.Node],
        mode: private.FakeTensorMode,
    ) -> None:
        self._graph, self._importer, self._mode = graph, importer, mode
        self._before = {node.tags["id"]: node for node in before if "id" in node.tags}
        self._output = graph.output_node()
        self.values: dict[str, Node] = {}
        """By their names in the rewritten graph."""
        self._kept: set[Node] = set()
        self._items: list[Node] = []

    def follow(self, after: Sequence[terms.Node]) -> None:
        with self._graph.inserting_before(self._output):
            for line in after:
                self._place(line)
        idle = {node for node in self._items if not node.users} - set(self._importer.nodes)
        for node in [*idle, *(n for n in reversed(self._importer.nodes) if n not in self._kept)]:
            self._graph.erase_node(node)

    def _place(self, line: terms.Node) -> None:
        if line.op == "aten.clone" and STAND_IN in line.tags:
            self.values[line.results[0].name] = self.values[line.arguments[0].name]
            return
        old = self._before.get(line.tags.get("id"))
        origin = self._importer.nodes[line.tags["id"] - 1] if old else None
        if old and origin and origin not in self._kept and _same_call(old, line):
            node = origin
            self._update(node, old, line)
        else:
            node = self._make(line, origin if line.op in (OPAQUE, VIEW) else None)
            node.meta |= {key: origin.meta[key] for key in _ORIGIN if origin and key in origin.meta}
        self._keep(node)
        if not isinstance(traced(node), list | tuple) or line.op in (OPAQUE, VIEW, *_INPUTS):
            self.values.update((value.name, node) for value in line.results)
            return
        items = {user.args[1]: user for user in node.users}
        for index, value in enumerate(line.results):
            item = items.get(index) or self._graph.call_function(operator.getitem, (node, index))
            item.meta.setdefault("val", traced(node)[index])
            self.values[value.name] = item
            self._items.append(item)
            self._keep(item)

    def _keep(self, node: Node) -> None:
        self._kept.add(node)
        if node.op not in ("placeholder", "output"):
            self._output.prepend(node)

    def _update(self, node: Node, old: terms.Node, line: terms.Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            return
        given = [self.values[value.name] for value in values_in(line.arguments)]
        if line.op in (OPAQUE, VIEW, "return"):
            _set_operands(node, given)
        elif spell(old.arguments) != spell(line.arguments) or set(given) != set(operands(node)):
            _, node.args, node.kwargs = self._call(line)

    def _make(self, line: terms.Node, original: Node | None) -> Node:
        if original is not None:
            node = self._graph.node_copy(original)
            _set_operands(node, [self.values[value.name] for value in values_in(line.arguments)])
            return node
        target, arguments, named = self._call(line)
        node = self._graph.call_function(target, arguments, named)
        fakes: Any = map_arg(
            (arguments, named), lambda operand: private.as_fake_of(self._mode, traced(operand))
        )
        with self._mode:
            node.meta["val"] = target(*fakes[0], **fakes[1])
        return node

    def _call(self, line: terms.Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        if line.op == "constant":
            return constant_call(line)
        arguments = from_term(line.arguments, lambda value: self.values[value.name])
        return (target := target_of(line.op)), *fx_arguments(target, arguments)


def _same_call(old: terms.Node, new: terms.Node) -> bool:
    return old.op == new.op and [v.type for v in old.results] == [v.type for v in new.results]


def _set_operands(node: Node, given: Sequence[Node]) -> None:
    remaining = iter(given)
    node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda _: next(remaining))
