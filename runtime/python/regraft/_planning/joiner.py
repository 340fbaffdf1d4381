"""A model's part in the turns of ranks that have taken another way through it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from regraft._compat import private
from regraft._distributed.placement import is_sharded, local_part, pad
from regraft._distributed.turns import Claim, Excerpt, Gradients
from regraft._engine import Rules
from regraft._planning.accumulation import Accumulation
from regraft._planning.excerpts import GRAPH
from regraft._runtime import CommContext, Program
from regraft._support.errors import Error
from regraft._support.log import log

_REMEMBERED_GRAPHS = 1024


class Joiner:
    rules: Rules
    """Whose dialects the graphs are in."""
    setting = ""

    def __init__(
        self,
        label: str,
        comm: CommContext,
        device: str,
        accumulation: Accumulation,
        parameters: Callable[[], dict[str, nn.Parameter]],
    ) -> None:
        self.label, self.comm, self.parameters = label, comm, parameters
        self.accumulation, self._device = accumulation, device
        self.own_sums, self.add_own_sums = accumulation.own_sums, accumulation.add_own_sums
        self._program = functools.lru_cache(_REMEMBERED_GRAPHS)(self._assemble)

    def claim(self, names: Sequence[str]) -> Claim:
        """For a pass that computes the gradients of these parameters."""
        parameters = self.parameters()
        fates = {name: private.fate_of_gradient(parameters[name]) for name in names}
        wanted = frozenset(name for name, fate in fates.items() if fate == "accumulated")
        objection = None
        if "returned" in fates.values() or (names and torch.is_grad_enabled()):
            objection = (
                "then a weight's gradient can only be added to its grad: call backward(), and "
                "neither torch.autograd.grad nor create_graph=True"
            )
        elif hooked := [n for n in sorted(wanted) if private.has_gradient_hooks(parameters[n])]:
            objection = (
                f"then no hook can be given the whole gradient of {hooked[0]}: do the hook's work "
                "after backward"
            )
        return Claim(self.label, wanted, objection)

    def can_join(self, excerpt: Excerpt) -> bool:
        """Its own rank asks, as one that failed in another's turn would leave that waiting."""
        try:
            self._program(excerpt.graph)
        except Error as error:
            log.warning("no other rank can join in this plan's collectives: %s", error)
            return False
        return True

    @torch.no_grad()
    def join(self, excerpt: Excerpt, wanted: Collection[str]) -> Gradients:
        program = self._program(excerpt.graph)
        parameters, inputs = self.parameters(), []
        for name, rows in excerpt.parameters:
            part = local_part(parameters[name]).detach().contiguous()
            inputs.append(pad(part, rows) if is_sharded(parameters[name]) else part)
        if not excerpt.finished:
            results = program.forward(inputs, self.comm)
        else:
            with self.accumulation.lending_to_others(excerpt.finished.intersection(wanted)):
                results = program.forward(inputs, self.comm)
        each = zip(excerpt.gradients, results, strict=True)
        return {name: placed(parameters[name], mean) for name, mean in each}

    def keep(self, gradients: Mapping[str, Any], wanted: Collection[str]) -> None:
        if means := {n: mean for n, mean in gradients.items() if n in wanted and mean is not None}:
            self.accumulation.add_means(means)

    def _assemble(self, graph: str) -> Program:
        """Another rank's graph names that rank's GPU."""
        device = f"cuda:{torch.cuda.current_device()}" if self._device == "cuda" else None
        return Program(self.rules.read(GRAPH, graph), GRAPH, False, device)


def placed(parameter: Any, mean: torch.Tensor) -> torch.Tensor:
    """The parameter's gradient, from a graph's, which may be that of a padded shard."""
    rows = slice(len(local_part(parameter))) if is_sharded(parameter) else ...
    return private.placed_like(parameter, mean[rows].contiguous())
