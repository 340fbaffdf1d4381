"""Runs rewritten graphs on other compilers, behind the native program's interface."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from regraft._compat import private
from regraft._engine import Module
from regraft._fx.collectives import communicating
from regraft._fx.fake_types import fake_value
from regraft._fx.phase import Phase
from regraft._fx.translate import Step
from regraft._fx.writer import Types
from regraft._ir.terms import Node
from regraft._runtime import CommContext, NodeTimer
from regraft._support.errors import Error, Unsupported

GraphCompiler = Callable[[GraphModule, list[Any]], Callable[..., Any]]
Run = Callable[[list[Any]], Any]
CompilePhase = Callable[[Phase, str, Types], Run]
"""Takes also the phase's kind: "forward", "backward" or "inference"."""


def inductor(phase: Phase, kind: str, types: Types) -> Run:
    """It compiles at the first call, as a plan may be made when tracing is long over. It draws
    PyTorch's own random numbers."""
    if phase.repeats_draws:
        raise Error("only the native executor can recompute a random draw")

    @functools.cache
    def compiled() -> Callable[..., Any]:
        phase.graph.recompile()  # Dynamo passes over code that FX wrote while it was tracing
        return torch.compile(phase.graph, backend="inductor", options={"fallback_random": True})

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
            with private.fake_mode():
                examples = [fake_value(value, types) for value in phase.inputs]
            private.propagate_fakes(phase.graph, examples)
            if not callable(compiled := compiler(phase.graph, examples)):
                raise Error(f"the {kind} graph's compiler gave {compiled!r}, not a function")
        return compiled if private.is_boxed(compiled) else lambda inputs: compiled(*inputs)


class ForeignProgram:
    def __init__(
        self,
        module: Module,
        name: str,
        saved: list[str],
        types: Types,
        compile_phase: CompilePhase,
        traced_in: private.FakeTensorMode,
    ) -> None:
        self._module, self._name, self._saved = module, name, saved
        self._types, self._compile_phase, self._traced_in = types, compile_phase, traced_in
        trains = any(node.in_backward for node in module.nodes(name))
        self._forward = self._compile("forward" if trains else "inference")
        self._backwards = {frozenset[str](): self._compile("backward")} if trains else {}

    def forward(self, inputs: list[Any], comm: CommContext, timer: NodeTimer | None) -> list[Any]:
        return _run(*self._forward, inputs, comm)

    def backward(
        self,
        inputs: list[Any],
        comm: CommContext,
        timer: NodeTimer | None,
        cleared: frozenset[str],
    ) -> list[Any]:
        if cleared not in self._backwards:
            self._backwards[cleared] = self._compile("backward", cleared)
        return _run(*self._backwards[cleared], inputs, comm)

    def _compile(self, kind: str, cleared: Collection[str] = ()) -> tuple[list[Node], Run]:
        phase = Phase(self._module, self._name, kind == "backward", self._saved, cleared)
        with self._traced_in:
            return phase.calls, self._compile_phase(phase, kind, self._types)


def _run(calls: list[Node], run: Run, inputs: list[Any], comm: CommContext) -> list[Any]:
    given = inputs.copy()
    inputs.clear()
    # The graph already holds its backward and its casts.
    with communicating(calls, comm), torch.no_grad(), private.without_autocast():
        return list(run(given))
