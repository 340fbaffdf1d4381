"""The course of one step on one rank, as it was planned and as it was measured."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from regraft._ir.terms import Node, values_in
from regraft._planning.step_log import LoggedStep, Run

RESIDENT, BUFFERS = "parameters and optimizer state", "communication buffers"
ACTIVATIONS, GRADIENTS = "activations", "gradients, also of activations"
KINDS = RESIDENT, BUFFERS, ACTIVATIONS, GRADIENTS
_UNNAMED = "the model's own code"


class Span(NamedTuple):
    track: str
    """"compute", "exposed" for a wait for the link, or "link"."""
    start: float
    seconds: float
    label: str


@dataclass
class Course:
    memory: list[tuple[float, int]] = field(default_factory=list, repr=False)
    """The live bytes from each time on."""
    spans: list[Span] = field(default_factory=list, repr=False)
    by_kind: dict[str, int] = field(default_factory=dict)
    """The bytes at the peak."""
    by_module: dict[str, int] = field(default_factory=dict)
    """The same without the parameters and their state. Numbered layers are taken together."""

    @property
    def peak_bytes(self) -> int:
        return sum(self.by_kind.values())

    @property
    def compute_seconds(self) -> float:
        return sum(span.seconds for span in self.spans if span.track == "compute")

    @property
    def exposed_seconds(self) -> float:
        return sum(span.seconds for span in self.spans if span.track == "exposed")


class _Tensor(NamedTuple):
    """Its first and its last moment are counted through the step."""

    first: int
    last: int | None
    bytes: int
    kind: str
    module: str


class Graph:
    """A plan's nodes, with the parameter that each one moves."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.by_result = {result.name: node for node in nodes for result in node.results}
        self.weight_of: dict[str, str] = {}
        for node in nodes:
            operands = list(values_in(node.arguments))
            if node.op == "param":
                self.weight_of[node.results[0].name] = node.arguments[0]
            elif len(operands) == len(node.results) and node.op.startswith(("comm.", "aten._to")):
                pairs = zip(node.results, operands, strict=True)
                moved = ((new, old) for new, old in pairs if old.name in self.weight_of)
                self.weight_of |= {new.name: self.weight_of[old.name] for new, old in moved}

    def module_of(self, node: Node) -> str:
        """Or, for a collective, that of what it moves."""
        while node.op.startswith("comm.") and not node.tags.get("module"):
            if (operand := next(values_in(node.arguments), None)) is None:
                break
            node = self.by_result[operand.name]
        return _layer(node.arguments[0]) if node.op == "param" else node.tags.get("module", "")


def _layer(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def family(module: str) -> str:
    """`layers.*.mlp` for `layers.3.mlp.up`."""
    return re.sub(r"(^|\.)\d+(?![^.])(\.[^.]+)?.*", r"\1*\2", module) or _UNNAMED


class Courses:
    """Of a logged step. `resident` is what the plan takes the parameters and their state for."""

    def __init__(self, step: LoggedStep, resident: int) -> None:
        self._step, self._calls = step, [run for run in step.runs if not run.backward]
        self.graphs = {run.plan: Graph(run.plan.nodes()) for run in step.runs}
        sized = [(run.plan.module, run.plan.conditions(run.sizes)) for run in self._calls]
        self._prediction = self._calls[0].plan.rules.plan(sized, resident + step.held_bytes)
        self._resident = resident
        backwards = [run._replace(backward=True) for run in reversed(self._calls)]
        self._planned = self._moments([*self._calls, *backwards])
        owners = (self._planned[each.owner] for each in self._prediction.allocations if each.buffer)
        self._buffers = {id(node) for _, node in owners}

    def _moments(self, runs: Iterable[Run]) -> list[tuple[Graph, Node]]:
        graphs = ((self.graphs[run.plan], run.backward) for run in runs)
        return [(g, n) for g, backward in graphs for n in g.nodes if n.in_backward == backward]

    def _describe(self, graph: Graph, node: Node) -> tuple[str, str]:
        is_gradient = node.in_backward and not node.tags.get("recomputed")
        kind = BUFFERS if id(node) in self._buffers else GRADIENTS if is_gradient else ACTIVATIONS
        if node.op == "input":
            return kind, "the outputs' gradients" if node.in_backward else "the inputs"
        return kind, family(graph.module_of(node))

    def planned(self) -> Course:
        course, moments = Course(), self._prediction.moments
        for moment, (graph, node) in zip(moments, self._planned, strict=True):
            course.memory.append((moment.stall.start, moment.live_bytes))
            times = {"exposed": moment.stall, "compute": moment.work, "link": moment.link}
            course.spans += [
                Span(track, time.start, time.seconds, _label(graph, node))
                for track, time in times.items()
                if time.seconds > 0
            ]
        tensors = [
            _Tensor(each.first, each.last, each.bytes, *self._describe(*self._planned[each.owner]))
            for each in self._prediction.allocations
            if not self._is_handed_on(each.owner)
        ]
        self._sum_up(course, tensors, self._resident)
        # Only estimates tell how long one graph's outputs last in the next.
        course.by_kind[ACTIVATIONS] += max(live for _, live in course.memory) - course.peak_bytes
        return course

    def _is_handed_on(self, moment: int) -> bool:
        """Whether it is an input that most likely another graph has made."""
        graph, node = self._planned[moment]
        outermost = self._calls[-1 if node.in_backward else 0]
        return node.op == "input" and graph is not self.graphs[outermost.plan]

    def measured(self, resident: int) -> Course:
        """With the host's times, which on a GPU are only those of starting the work."""
        course, clock, starts = Course(), 0.0, list[float]()
        runs, index = self._step.runs, dict[tuple[int, int], int]()
        times = itertools.chain(self._step.log.seconds(), itertools.repeat([]))
        for number, (run, seconds) in enumerate(zip(runs, times, strict=False)):
            graph = self.graphs[run.plan]
            for position, node in enumerate(graph.nodes):
                index[number, position] = len(starts)
                starts.append(clock)
                for spent in seconds[position : position + 1]:
                    for track, time in (("exposed", spent.wait), ("compute", spent.work)):
                        course.spans += [Span(track, clock, time, _label(graph, node))] * (time > 0)
                        clock += time
        tensors = []
        for each in self._step.log.allocations():
            graph = self.graphs[runs[each.first[0]].plan]
            if (node := graph.by_result[each.value]).op != "param":
                last = None if each.last is None else index[each.last]
                tensors.append(
                    _Tensor(index[each.first], last, each.bytes, *self._describe(graph, node))
                )
        changes = [0] * (len(starts) + 1)
        for tensor in tensors:
            changes[tensor.first] += tensor.bytes
            changes[-1 if tensor.last is None else tensor.last + 1] -= tensor.bytes
        levels = itertools.accumulate(changes, initial=resident + self._step.held_bytes)
        course.memory = list(zip(starts, itertools.islice(levels, 1, None), strict=False))
        self._sum_up(course, tensors, resident)
        return course

    def _sum_up(self, course: Course, tensors: Sequence[_Tensor], resident: int) -> None:
        peak = max(range(len(course.memory)), key=lambda moment: course.memory[moment][1])
        kinds, modules = (
            Counter({RESIDENT: resident, GRADIENTS: self._step.held_bytes}),
            Counter[str](),
        )
        for tensor in tensors:
            if tensor.first <= peak and (tensor.last is None or peak <= tensor.last):
                kinds[tensor.kind] += tensor.bytes
                modules[tensor.module] += tensor.bytes
        course.by_kind = {kind: kinds[kind] for kind in KINDS}
        course.by_module = dict(modules.most_common())


def _label(graph: Graph, node: Node) -> str:
    module = graph.module_of(node)
    return node.op + f" in {module}" * bool(module) + ", backward" * node.in_backward
