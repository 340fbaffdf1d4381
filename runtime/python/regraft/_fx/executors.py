"""Other compilers, for the regions of compute that the native executor leaves to them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from regraft._compat import private
from regraft._engine import spell
from regraft._fx.calls import target_of
from regraft._fx.emitter import can_emit, emit
from regraft._fx.fake_types import fake_value
from regraft._fx.writer import Types
from regraft._ir.terms import Node, Size, Value, values_in
from regraft._runtime import Program
from regraft._support.errors import Error

GraphCompiler = Callable[[GraphModule, list[Any]], Callable[..., Any]]
Kernel = Callable[[list[Any]], Any]
Compiling = Callable[[str], AbstractContextManager[object]]
"""Around a compile of what it is told, which the user is to hear of."""

_ON_PACKED_WEIGHTS = ("regraft.pack_filters", "regraft.packed_convolution")


@dataclass(frozen=True)
class ComputeRegion:
    graph: GraphModule
    calls: Sequence[Node]
    inputs: Sequence[Value]
    kind: str
    """Which graph it is a part of: "forward", "backward" or "inference"."""
    types: Types
    compiling: Compiling


RegionCompiler = Callable[[ComputeRegion], Kernel | None]
"""With no kernel, the native executor runs the region's nodes."""


class Inductor:
    """It compiles at a region's first run, as a plan may be made when tracing is long over, and
    once for all the layers and plans that repeat the region."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, ...], Kernel] = {}

    def __call__(self, region: ComputeRegion) -> Kernel | None:
        targets = (target_of(node.op) for node in region.calls)
        if sum(isinstance(op, private.Operator) and not op.is_view for op in targets) < 2:
            return None  # there is nothing to fuse

        @functools.cache
        def compiled() -> Callable[..., Any]:
            graph.recompile()  # Dynamo passes over code that FX wrote while it was tracing
            return torch.compile(graph, backend=inductor)

        def inductor(traced: GraphModule, inputs: Sequence[object]) -> Any:
            with compiling(f"Inductor's code for a part of {kind}"):
                return private.compile_with_inductor(traced, inputs)

        graph, kind, compiling = region.graph, region.kind, region.compiling
        constants = [[n.arguments, n.results[0].type] for n in region.calls if n.op == "constant"]
        key = graph.code, spell(constants), spell([value.type for value in region.inputs])
        return self._kernels.setdefault(key, lambda inputs: compiled()(*inputs))


@dataclass(frozen=True)
class UsersCompilers:
    """They are called as AOTAutograd would call them."""

    forward: GraphCompiler | None
    backward: GraphCompiler | None
    inference: GraphCompiler | None

    def __call__(self, region: ComputeRegion) -> Kernel | None:
        own: GraphCompiler | None = getattr(self, region.kind)
        if (compiler := self.forward if own is None else own) is None:
            return None
        with private.fake_mode():
            examples = [fake_value(value, region.types) for value in region.inputs]
        private.propagate_fakes(region.graph, examples)
        if not callable(compiled := compiler(region.graph, examples)):
            raise Error(f"the {region.kind} graph's compiler gave {compiled!r}, not a function")
        return compiled if private.is_boxed(compiled) else lambda inputs: compiled(*inputs)


def compilable(nodes: Sequence[Node]) -> Iterator[bool]:
    """Other compilers know no hidden state, so they get no call under a device guard, no draw of a
    graph that saves and restores the generator, and no custom operator that writes. Nor do they
    get a size that depends on the data, or a weight in oneDNN's own format."""
    guards, replays = 0, any(node.op.startswith("random.") for node in nodes)
    for node in nodes:
        guards += (node.op == "device.enter") - (node.op == "device.restore")
        op: Any = target_of(node.op)
        draws = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        writes = private.is_custom_operator(op) and private.written_parameters(op)
        is_routed = any(map(_is_sized_by_data, [*values_in(node.arguments), *node.results]))
        is_own = is_routed or node.op in _ON_PACKED_WEIGHTS
        yield can_emit(node) and not (guards or writes or (replays and draws) or is_own)


def _is_sized_by_data(value: Value) -> bool:
    sizes = getattr(value.type, "shape", None) or getattr(value.type, "parameters", [])
    return any(isinstance(size, Size) and "about(" in size.text for size in sizes)


@dataclass(frozen=True)
class RegionKernels:
    """Makes them for the plans of one traced graph."""

    compiler: RegionCompiler
    types: Types
    traced_in: private.FakeTensorMode
    compiling: Compiling

    def __call__(
        self, nodes: Sequence[Node], program: Program, backward: bool, cleared: frozenset[str]
    ) -> tuple[Kernel | None, ...]:
        values = {value.name: value for node in nodes for value in node.results}
        kind = "backward" if backward else "forward" if nodes[-1].in_backward else "inference"
        kernels = []
        for outline in program.regions(backward):
            calls = [nodes[place] for place in outline.places]
            inputs = [values[name] for name in outline.inputs]
            graph = emit(calls, inputs, [values[name] for name in outline.outputs], cleared)
            region = ComputeRegion(graph, calls, inputs, kind, self.types, self.compiling)
            with self.traced_in, private.without_autocast():
                kernels.append(self.compiler(region))
        return tuple(kernels)
