"""Turns one direction of a rewritten graph into an FX graph."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

import regraft._fx.collectives  # noqa: F401 (it registers the operators)
from regraft._compat import private
from regraft._compat.literals import from_term, from_word
from regraft._engine import Module
from regraft._fx.calls import fx_arguments, target_of
from regraft._ir.terms import GraphName, Node, TensorType, Value, evaluate, values_in
from regraft._support.errors import Error

TAGS = "regraft_tags"
"""The key of an FX node's meta that holds the tags of the node that it stands for."""

_ZEROS_LIKE = torch.ops.aten.zeros_like.default
_NATIVE_ONLY = (
    "comm.offload",
    "comm.fetch",
    "comm.part",
    "comm.interleave",
    "comm.join",
    "comm.total",
)


class Phase:
    """Forward gives its outputs and then the saved values. Backward takes those and then its
    inputs, and gives the gradients. Zeros stand for the values that `cleared` names."""

    def __init__(
        self,
        module: Module,
        name: str,
        backward: bool,
        saved: Sequence[str] = (),
        cleared: Collection[str] = (),
    ) -> None:
        self._module, self._graph, self._root = module, Graph(), torch.nn.Module()
        self._values: dict[str, Any] = {}
        self._token: Any = None
        self._before_draw: Node | None = None
        self.repeats_draws = False
        self.calls: list[Node] = []
        """Of the comm dialect, in order."""
        nodes = module.nodes(name)
        by_name = {value.name: value for node in nodes for value in node.results}
        own = [node for node in nodes if node.in_backward == backward]
        self.inputs = [by_name[name] for name in saved if backward]
        self.inputs += [node.results[0] for node in own if node.op in ("param", "input")]
        for number, value in enumerate(self.inputs):
            self._values[value.name] = self._graph.placeholder(f"input_{number}")
        outputs = []
        for node in own:
            self._tags = node.tags
            if node.op in ("return", "grad"):
                outputs += self._term(
                    node.arguments[0] if node.op == "return" else node.arguments[1:]
                )
            elif node.op.startswith("random."):
                self.repeats_draws = True
                self._before_draw = None if node.op == "random.resume" else node
            elif node.op not in ("param", "input", "backward", "comm.release"):
                self._values.update(
                    zip((value.name for value in node.results), self._call(node), strict=True)
                )
                for dead in (value.name for value in node.results if value.name in cleared):
                    self._values[dead] = self._add(_ZEROS_LIKE, self._values[dead])
        outputs += [self._values[name] for name in saved if not backward]
        if any(isinstance(output, tuple) for output in outputs):
            raise Error("only the native executor can wait in backward for what forward started")
        self._graph.output(tuple(outputs))
        self.graph = GraphModule(self._root, self._graph)

    def _call(self, node: Node) -> Sequence[Any]:
        if node.op == "constant":
            return [self._constant(node)]
        if node.op == "comm.wait":
            return [self._wait(self._term(node.arguments[0]), node.results[0])]
        if node.op.startswith(_NATIVE_ONLY):
            raise Error(f"only the native executor can run {node.op}")
        if node.op.startswith("comm."):
            return self._start(node)
        arguments = self._term(node.arguments)
        if node.op == "control.cond":
            made, several = (
                self._add(torch.ops.higher_order.cond, *arguments[:3], tuple(arguments[3])),
                True,
            )
        elif (op := target_of(node.op)) is not None:
            positional, named = fx_arguments(op, arguments)
            if not isinstance(op, private.Operator):
                return [self._add(op, *positional)]
            add = self._draw if torch.Tag.nondeterministic_seeded in op.tags else self._add
            made, schema = add(op, *positional, **named), private.schema(op)
            several = len(schema.returns) != 1 or isinstance(schema.returns[0].type, torch.ListType)
        else:
            raise Error(
                f"PyTorch has no operator {node.op}, so only the native executor can run it"
            )
        return (
            [self._add(operator.getitem, made, i) for i in range(len(node.results))]
            if several
            else [made]
        )

    def _draw(self, *call: Any, **named: Any) -> Any:
        """Other compilers know no hidden state, so a repeated draw takes its state as a value."""
        before, self._before_draw = self._before_draw, None
        if before is None:
            return self._add(*call, **named)
        if before.op == "random.replay":
            state = self._term(before.arguments[0])
            return self._add(private.DRAW_WITH_STATE, state, *call, **named)
        both = self._add(private.DRAW_AND_SAVE_STATE, *call, **named)
        self._values[before.results[0].name] = self._add(operator.getitem, both, 0)
        return self._add(operator.getitem, both, 1)

    def _start(self, node: Node) -> Sequence[Any]:
        if self._token is None:
            self._token = self._add(torch.ops.aten.zeros.default, [1], device=torch.device("cpu"))
        number, operands = len(self.calls), self._term(list(values_in(node.arguments)))
        self.calls.append(node)
        self._token = self._add(torch.ops.regraft.start.default, self._token, number, operands)
        pending = [(number, index) for index in range(len(node.results))]
        if node.op in ("comm.defer", "comm.add_deferred"):
            return [self._wait(pending[0], node.results[0])]
        return pending

    def _wait(self, pending: tuple[Any, ...], result: Value) -> Any:
        assert isinstance(result.type, TensorType)
        if not all(isinstance(size, int) for size in result.type.shape):
            raise Error("only the native executor can run a collective whose sizes are symbolic")
        type = result.type.shape, from_word(result.type.dtype), from_word(result.type.device)
        both = self._add(torch.ops.regraft.wait.default, self._token, *pending, *type)
        self._token = self._add(operator.getitem, both, 0)
        return self._add(operator.getitem, both, 1)

    def _constant(self, node: Node) -> Any:
        type = node.results[0].type
        if not isinstance(type, TensorType):
            return node.arguments[0]
        with private.real_tensors():
            held = torch.tensor(node.arguments[0], dtype=from_word(type.dtype), device=type.device)
            held = held.view([evaluate(size, {}) for size in type.shape])
        return self._add(torch.ops.aten.lift_fresh_copy.default, self._attribute(held))

    def _attribute(self, held: object) -> Any:
        setattr(self._root, name := f"held_{len(self._graph.nodes)}", held)
        return self._tagged(self._graph.get_attr(name))

    def _term(self, term: Any) -> Any:
        return from_term(term, self._resolve)

    def _resolve(self, term: Value | GraphName) -> Any:
        if isinstance(term, Value):
            return self._values[term.name]
        return self._attribute(Phase(self._module, term.name, False).graph)

    def _add(self, target: Any, *arguments: Any, **named: Any) -> Any:
        return self._tagged(self._graph.call_function(target, arguments, named))

    def _tagged(self, made: Any) -> Any:
        made.meta[TAGS] = self._tags
        return made
