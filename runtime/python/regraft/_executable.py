"""Runs a rewritten graph on the native executor, under AOTAutograd's calling convention."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from regraft import _private
from regraft._engine import Module
from regraft._placement import pad
from regraft._runtime import Program, Transport
from regraft._terms import TensorType
from regraft._translate import Step, outputs, placeholders

_RUN = "regraft_run"


class Executable:
    def __init__(self, module: Module, step: Step, group: str) -> None:
        with _private.real_tensors():
            self._program = Program(module, step.name, False)
        self._transport = Transport(group)
        self._sources, self._constants, self._gradients = (
            step.sources,
            step.constants,
            step.gradients,
        )
        nodes = module.nodes(step.name)
        inputs = [n for n in nodes if n.op in ("param", "input") and not n.in_backward]
        # A shard that is shorter than the others is padded on the way in, and its gradient cut.
        self._padded_rows = {
            source: node.results[0].type.shape[0]
            for source, node in zip(step.sources, inputs, strict=True)
            if "rows" in node.tags and isinstance(node.results[0].type, TensorType)
        }
        self._held_rows: dict[int, int] = {}
        types = {value.name: value.type for node in nodes for value in node.results}
        self.saved = self._program.saved()
        # Autograd saves only tensors, so a saved number travels in one.
        self._numbers = [
            i for i, name in enumerate(self.saved) if not isinstance(types[name], TensorType)
        ]

    def forward(self, arguments: list[Any]) -> list[Any]:
        for position, rows in self._padded_rows.items():
            self._held_rows[position] = len(arguments[position])
            arguments[position] = pad(arguments[position], rows)  # type: ignore[arg-type]
        given = [*arguments, *self._constants]
        arguments.clear()
        results = self._program.forward(
            [given[source] for source in self._sources], self._transport
        )
        count = len(results) - len(self.saved)
        for index in self._numbers:
            number = results[count + index]
            dtype = torch.float64 if isinstance(number, float) else None
            results[count + index] = torch.tensor(number, dtype=dtype, device="cpu")
        return _distinct(results[:count], [*given, *results[count:]]) + results[count:]

    def backward(self, arguments: list[Any]) -> list[Any]:
        for index in self._numbers:
            arguments[index] = arguments[index].item()
        results = self._program.backward(arguments, self._transport)
        gradients: list[Any] = [None] * (len(self._sources) - len(self._constants))
        for position, gradient in zip(self._gradients, results, strict=True):
            held = self._held_rows.get(position)
            gradients[position] = gradient if held is None else gradient[:held]
        return gradients

    def stand_ins(
        self, forward: GraphModule, backward: GraphModule, output_count: int
    ) -> tuple[GraphModule, GraphModule]:
        """Graphs for AOTAutograd to inspect. They have the signatures of the rewritten halves and
        no bodies, and `runner` finds the executor behind them."""
        with _private.fake_mode():
            saved = [torch.empty(0) for _ in self.saved]

        def examples(nodes: Sequence[Any]) -> list[Any]:
            return [
                node.meta.get("val") if isinstance(node, torch.fx.Node) else node for node in nodes
            ]

        returned = examples(outputs(forward)[:output_count]) + saved
        tangents = [node for node in placeholders(backward) if node.name.startswith("tangents")]
        return (
            _stand_in(self.forward, examples(placeholders(forward)), returned),
            _stand_in(self.backward, saved + examples(tangents), examples(outputs(backward))),
        )


def runner(stand_in: GraphModule, example_inputs: object) -> Callable[[list[Any]], Any]:
    (call,) = (node for node in stand_in.graph.nodes if _RUN in node.meta)
    return _private.boxed(call.meta[_RUN])


def _stand_in(
    run: Callable[[list[Any]], Any], inputs: Sequence[Any], results: Sequence[Any]
) -> GraphModule:
    graph = Graph()

    def typed(node: torch.fx.Node, example: object) -> torch.fx.Node:
        node.meta["val"] = example
        return node

    arguments = [
        typed(graph.placeholder(f"input_{i}"), example) for i, example in enumerate(inputs)
    ]
    call = graph.call_function(list, (arguments,))
    call.meta[_RUN] = run
    graph.output(
        [
            None
            if example is None
            else typed(graph.call_function(operator.getitem, (call, i)), example)
            for i, example in enumerate(results)
        ]
    )
    return GraphModule(torch.nn.Module(), graph)


def _distinct(results: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Autograd marks tensor objects, so an output that a rewrite merged with another value, such
    as a detached one, must not be the same object."""
    seen = set(map(id, others))
    distinct = []
    for result in results:
        distinct.append(
            result.detach() if isinstance(result, torch.Tensor) and id(result) in seen else result
        )
        seen.add(id(result))
    return distinct
