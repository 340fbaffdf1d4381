"""Records a model's graphs as the rules of one stage are given them."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from regraft._backend.capture_stage import capture_graphs
from regraft._backend.compiler import Tracer
from regraft._config.dumps import Dumps
from regraft._config.rules import ALWAYS_APPLIED, load_rules
from regraft._fx.stamps import Kinds
from regraft._fx.step import Step
from regraft._fx.writer import Source
from regraft._support.errors import Error, Unsupported


class Recorder(Tracer):
    """A backend that records each graph and then lets it run as it was."""

    def __init__(self, model: nn.Module, stage: str) -> None:
        super().__init__(load_rules(list(ALWAYS_APPLIED)), Dumps(None), model)
        self._stage, self.has_blocks = stage, stage == "step"
        self._source = Source()

    def __call__(self, graph: GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
        original = copy.deepcopy(graph).forward  # tracing removes the markers
        try:
            if self._stage == "capture":
                self._source.graphs += capture_graphs(graph, len(self._source.graphs))
                return original
            names, _ = self._bound(graph, inputs)
            if self._stage == "forward":
                self._prepare(graph, inputs, names)
                for region in self._regions(graph, names, Kinds(graph, names.origins)):
                    self._note(region.step)
            else:
                self._note(self._trace(graph, inputs, names))
        except Unsupported as reason:
            raise Error(f"the model cannot be captured: {reason}") from None
        return original

    def text(self) -> str:
        if not self._source.graphs:
            raise Error("the model cannot be captured: Dynamo compiled none of it")
        return self._source.module(self._rules).text()

    def _note(self, step: Step) -> None:
        self._source.graphs += step.source.graphs
        self._source.declarations |= step.source.declarations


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
