"""Records a model's step graphs as they are before any step rule."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.fx import GraphModule

from regraft._compiler import Tracer
from regraft._errors import Error, Unsupported
from regraft._rules import load_rules
from regraft._translate import Step
from regraft._writer import file_text


class _Recorded(Exception):
    """Ends AOTAutograd's work once the graph is known."""


class Recorder(Tracer):
    """A backend that records each graph and then lets it run as it was."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(load_rules(["device_guards"]), model)
        self._recorded: list[Step] = []

    def __call__(self, graph: GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
        original = copy.deepcopy(graph).forward  # tracing removes the markers
        try:
            with contextlib.suppress(_Recorded):
                self.trace(graph, inputs, self._record)
        except Unsupported as reason:
            raise Error(f"the model cannot be captured: {reason}") from None
        return original

    def text(self) -> str:
        if not self._recorded:
            raise Error("the model cannot be captured: Dynamo compiled none of it")
        declarations = {
            line: None for step in self._recorded for line in step.declarations.values()
        }
        graphs = [graph for step in self._recorded for graph in step.graphs]
        return self._rules.read("<captured graph>", file_text(list(declarations), graphs)).text()

    def _record(self, step: Step) -> NoReturn:
        self._recorded.append(step)
        self._steps += 1
        raise _Recorded


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undoes what a forward pass does to the random generator and to buffers."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng():
            yield
    finally:
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.copy_(saved)
