"""Runs a rewritten graph on the native executor, under AOTAutograd's calling convention."""

import contextlib
import itertools
import operator
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from regraft._backend.rerun import Arrival
from regraft._compat import private
from regraft._distributed.placement import pad
from regraft._fx.tangents import Tangents, sources_of_gradients, tangents_of
from regraft._fx.translate import Step, outputs, placeholders
from regraft._ir.terms import TensorType
from regraft._planning.plan import Plan, Plans, Sizes
from regraft._planning.planner import Planner
from regraft._runtime import NodeTimer

_RUN = "regraft_run"


class Executable:
    """One of Dynamo's graphs, with a plan for each key that it has been run with."""

    def __init__(self, step: Step, planner: Planner, plans: Plans) -> None:
        self._planner, self._plans = planner, plans
        self._sources, self._constants, self._gradients = (
            step.sources,
            step.constants,
            step.gradients,
        )
        self.plan = plans.all[0]
        """The one that ran last."""
        # A shard that is shorter than the others is padded on the way in, and its gradient cut.
        self._padded_rows = {
            source: node.results[0].type.shape[0]
            for source, node in zip(step.sources, self.plan.inputs, strict=True)
            if "rows" in node.tags and isinstance(node.results[0].type, TensorType)
        }
        self._held_rows: dict[int, int] = {}
        # AOTAutograd fixes the number of saved tensors, and a later plan may keep each weight. The
        # last one is a token, which tells backward its plan and its sizes.
        self._slots = self.plan.saved_count + len(self._padded_rows) + 1
        self._overflow: dict[int, list[Any]] = {}
        """By a token's serial number, what a plan has saved beyond the slots."""
        self._serials = itertools.count()
        weights = {
            source: node.arguments[0]
            for source, node in zip(step.sources, self.plan.inputs, strict=True)
            if node.op == "param"
        }
        arguments = range(len(step.sources) - len(step.constants))
        self._input_names = [weights.get(position, f"input {position}") for position in arguments]
        self._gradient_sources: list[Tangents] = []
        self._arrival = Arrival()

    def forward(self, arguments: list[Any]) -> list[Any]:
        for position, rows in self._padded_rows.items():
            self._held_rows[position] = len(arguments[position])
            arguments[position] = pad(arguments[position], rows)  # type: ignore[arg-type]
        given = [*arguments, *self._constants]
        arguments.clear()
        inputs = [given[source] for source in self._sources]
        sizes = self.plan.sizes(inputs)
        token = torch.tensor([0, serial := next(self._serials), *sizes], device="cpu")
        token[0] = number = self._plans.number(
            self._planner.begin_call(self._plans, sizes, token), sizes
        )
        plan = self.plan = self._plans.all[number]
        with self._running(plan, sizes, backward=False) as (timer, _):
            results = plan.forward(inputs, self._planner.comm, timer)
        count = len(results) - plan.saved_count
        saved = results[count:]
        for index in plan.saved_numbers:  # autograd saves only tensors
            dtype = torch.float64 if isinstance(saved[index], float) else None
            saved[index] = torch.tensor(saved[index], dtype=dtype, device="cpu")
        results = _distinct(results[:count], [*given, *saved])
        if len(saved) >= self._slots:
            saved, self._overflow[serial] = saved[: self._slots - 1], saved[self._slots - 1 :]
            weakref.finalize(token, self._overflow.pop, serial)
        return results + saved + [token] * (self._slots - len(saved))

    def infer(self, arguments: list[Any]) -> list[Any]:
        return self.forward(arguments)[: -self._slots]

    def expect(self, arrival: Arrival) -> None:
        """Just before `backward`."""
        self._arrival = arrival

    def backward(self, arguments: list[Any]) -> list[Any]:
        arrival, self._arrival = self._arrival, Arrival()
        gradients: list[Any] = [None] * (len(self._sources) - len(self._constants))
        if arrival.superseded:
            return gradients
        number, serial, *sizes = arguments[self._slots - 1].tolist()
        plan, last = self._plans.all[number], self._slots - 1
        arguments[min(plan.saved_count, last) : self._slots] = self._overflow.get(serial, [])
        for index in plan.saved_numbers:
            arguments[index] = arguments[index].item()
        unused = self._unused(arrival.absent)
        with self._planner.accumulation.lending_sums(plan.held, plan.finished, unused) as idle:
            results, idle_everywhere = self._run_backward(
                plan, arguments, tuple(sizes), arrival.absent, idle
            )
        for position, gradient in itertools.compress(
            zip(self._gradients, results, strict=True), plan.gives
        ):
            held = self._held_rows.get(position)
            if not idle_everywhere or self._input_names[position] not in idle_everywhere:
                gradients[position] = gradient if held is None else gradient[:held]
        return gradients

    def _unused(self, absent: Tangents) -> list[str]:
        """The inputs whose gradients come from absent tangents alone."""
        pairs = zip(self._input_names, self._gradient_sources, strict=True) if absent else ()
        return [name for name, sources in pairs if sources and sources <= absent]

    def _run_backward(
        self, plan: Plan, inputs: list[Any], sizes: Sizes, absent: Tangents, idle: set[str]
    ) -> tuple[list[Any], set[str]]:
        """Also gives those of the `idle` inputs that no other rank has a gradient for."""
        digest = zlib.crc32("\n".join(sorted(idle)).encode())
        with self._running(plan, sizes, backward=True, remark=digest) as (timer, remarks):
            results = plan.backward(inputs, self._planner.comm, timer, absent)
        if len(set(remarks())) > 1:
            idle = set.intersection(
                *self._planner.mesh_info.checker.collect("the unused weights", idle)
            )
        return results, idle

    @contextlib.contextmanager
    def _running(
        self, plan: Plan, sizes: Sizes, backward: bool, remark: int = 0
    ) -> Iterator[tuple[NodeTimer | None, Callable[[], list[float]]]]:
        planner, fingerprint = self._planner, plan.fingerprints[backward]
        stand_in = plan.stand_in(backward, planner.comm)
        with (
            planner.mesh_info.checker.running(fingerprint, planner.batch_ranks, stand_in, remark)
            if fingerprint.phrases
            else nullcontext(list) as remarks,
            planner.step_timer.timing(plan, sizes, backward)
            if planner.step_timer
            else nullcontext() as timer,
        ):
            yield timer, remarks

    def stand_ins(
        self, forward: GraphModule, backward: GraphModule, output_count: int
    ) -> tuple[GraphModule, GraphModule]:
        """Graphs for AOTAutograd to inspect. They have the signatures of the rewritten halves and
        no bodies, and `runner` finds the executor behind them."""
        with private.fake_mode():
            saved = [torch.empty(0) for _ in range(self._slots)]

        def examples(nodes: Sequence[Any]) -> list[Any]:
            return [
                node.meta.get("val") if isinstance(node, torch.fx.Node) else node for node in nodes
            ]

        returned = examples(outputs(forward)[:output_count]) + saved
        tangents = tangents_of(backward)
        self._gradient_sources = sources_of_gradients(backward)
        return (
            _stand_in(self.forward, examples(placeholders(forward)), returned),
            _stand_in(self.backward, saved + examples(tangents), examples(outputs(backward))),
        )


def runner(stand_in: GraphModule, example_inputs: object) -> Callable[[list[Any]], Any]:
    (call,) = (node for node in stand_in.graph.nodes if _RUN in node.meta)
    return private.boxed(call.meta[_RUN])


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
