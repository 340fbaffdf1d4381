"""Runs rewritten graphs on other compilers, behind the native program's interface."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from regraft import _private
from regraft._engine import Module
from regraft._errors import Error, Unsupported
from regraft._fx_collectives import communicating
from regraft._fx_graph import Phase
from regraft._oracle import fake_value
from regraft._runtime import Endpoint, NodeTimer
from regraft._translate import Step
from regraft._writer import Types

GraphCompiler = Callable[[GraphModule, list[Any]], Callable[..., Any]]
Run = Callable[[list[Any]], Any]
CompilePhase = Callable[[Phase, str, Types], Run]
"""Takes also the phase's kind: "forward", "backward" or "inference"."""


def inductor(phase: Phase, kind: str, types: Types) -> Run:
    """It compiles at the first call, as a plan may be made when tracing is long over."""
    if phase.repeats_draws:
        raise Error("only the native executor can recompute a random draw")

    @functools.cache
    def compiled() -> Callable[..., Any]:
        phase.graph.recompile()  # Dynamo passes over code that FX wrote while it was tracing
        return torch.compile(phase.graph, backend="inductor")

    return lambda inputs: compiled()(*inputs)


def check_foreign(step: Step, compile_phase: CompilePhase) -> None:
    if step.has_guards:
        raise Unsupported("only the native executor can keep a kernel's device guard")
    if step.repeats_draws and compile_phase is inductor:
        raise Unsupported("Inductor cannot be given a checkpoint with a random draw in it")


@dataclass(frozen=True)
class UsersCompilers:
    """They are called as AOTAutograd would call them."""

    forward: GraphCompiler | None
    backward: GraphCompiler | None
    inference: GraphCompiler | None

    def __call__(self, phase: Phase, kind: str, types: Types) -> Run:
        own: GraphCompiler | None = getattr(self, kind)
        compiler = self.forward if own is None else own
        compiled: Callable[..., Any] = phase.graph
        if compiler is not None:
            with _private.fake_mode():
                examples = [fake_value(value, types) for value in phase.inputs]
            _private.propagate_fakes(phase.graph, examples)
            if not callable(compiled := compiler(phase.graph, examples)):
                raise Error(f"the {kind} graph's compiler gave {compiled!r}, not a function")
        return compiled if _private.is_boxed(compiled) else lambda inputs: compiled(*inputs)


class ForeignProgram:
    def __init__(
        self, module: Module, name: str, saved: list[str], types: Types, compile_phase: CompilePhase
    ) -> None:
        trains = any(node.in_backward for node in module.nodes(name))
        self._phases = []
        for kind in ("forward", "backward") if trains else ("inference",):
            phase = Phase(module, name, kind == "backward", saved)
            self._phases.append((phase.calls, compile_phase(phase, kind, types)))

    def forward(self, inputs: list[Any], endpoint: Endpoint, timer: NodeTimer | None) -> list[Any]:
        return self._run(0, inputs, endpoint)

    def backward(self, inputs: list[Any], endpoint: Endpoint, timer: NodeTimer | None) -> list[Any]:
        return self._run(1, inputs, endpoint)

    def _run(self, direction: int, inputs: list[Any], endpoint: Endpoint) -> list[Any]:
        calls, run = self._phases[direction]
        given = inputs.copy()
        inputs.clear()
        # The graph already holds its backward and its casts.
        with communicating(calls, endpoint), torch.no_grad(), _private.without_autocast():
            return list(run(given))
