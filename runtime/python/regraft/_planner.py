"""Chooses the course of each step of a model, alike on all ranks.

A step with inputs larger than any before, on any rank, runs cautiously. The ranks then agree on
what it needed, and later steps spend the rest of the budget.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from regraft import _private
from regraft._accumulation import Accumulation
from regraft._envelope import Agreement, Batches, describe_batch
from regraft._modules import stored_parameters
from regraft._peers import Peers
from regraft._placement import is_sharded, padded_bytes
from regraft._plan import Plan, Sizes
from regraft._roll_call import Intent
from regraft._rulebook import Course, Rulebook
from regraft._runtime import Endpoint
from regraft._stopwatch import Stopwatch


class _Call(NamedTuple):
    plan: Plan
    sizes: Sizes
    token: weakref.ref[torch.Tensor]
    """Lives as long as what the call saved for backward."""


class Planner:
    def __init__(
        self,
        rulebook: Rulebook,
        peers: Peers,
        model: nn.Module | None,
        endpoint: Endpoint | None = None,
    ) -> None:
        self.peers = peers
        self._model = weakref.ref(model) if model is not None else lambda: None
        self.endpoint = endpoint or peers.new_endpoint()
        self.accumulation = Accumulation(self.endpoint, self.parameters)
        number = next(peers.roll.models)
        self.label = f" in model {number}" * (number > 1)
        self._faults = peers.roll.faults
        self.stopwatch: Stopwatch | None = None
        self._calls: list[_Call] = []
        self._watching = False
        self.adopt(rulebook)

    def adopt(self, rulebook: Rulebook) -> None:
        """Plans all graphs again, from their next call."""
        self.rulebook = rulebook
        self._course = self._last = Course(rulebook)
        self._agreement = Agreement(self.peers.roll, rulebook.budget)
        self._batches = Batches()
        self._optimizer_state = rulebook.given.options()["optimizer_state"]

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(stored_parameters(self._model() or nn.Module()))

    def course(self) -> Course:
        """A checkpoint runs a graph twice, and both runs must save the same values."""
        return self._course.cautious() if _private.hooks_saved_tensors() else self._course

    def note_call(self, cautious: Plan, sizes: Sizes, token: torch.Tensor) -> None:
        if self._watching:
            self._calls.append(_Call(cautious, sizes, weakref.ref(token)))

    def is_watching(self) -> bool:
        return self._watching

    @contextlib.contextmanager
    def step(self, model: nn.Module, arguments: object) -> Iterator[None]:
        """Around each call of the model."""
        roll = self.peers.roll
        trains = not self._watching and torch.is_grad_enabled() and not _private.in_backward()
        # With whole weights, one rank may evaluate alone, or take more steps inside no_sync.
        reduces = self.rulebook.budget != "min" or not self.accumulation.is_holding()
        shared = (trains and reduces) or any(map(is_sharded, self.parameters().values()))
        with (
            roll.telling_of_failure() if shared else contextlib.nullcontext(),
            self._training_step(model, arguments) if trains else contextlib.nullcontext(),
        ):
            yield
            if shared:
                roll.announce(Intent(f"the end of forward{self.label}"))

    @contextlib.contextmanager
    def _training_step(self, model: nn.Module, arguments: object) -> Iterator[None]:
        if self.stopwatch is not None:
            self.stopwatch.next_step()
        cautious = Course(self.rulebook, self.accumulation.begin_step())
        if self.rulebook.budget == "min":
            self._follow(cautious)
            yield
            return
        self._calls = [call for call in self._calls if call.token() is not None]
        parameters = self.parameters()
        form, sizes = describe_batch(arguments)
        held = sum(parameter.grad is not None for parameter in parameters.values())
        trained = sum(parameter.requires_grad for parameter in parameters.values())
        form = (
            form,
            cautious.accumulation,
            model.training,
            torch.is_autocast_enabled(self.peers.device),
        )
        sizes += [held, trained, len(self._calls)]
        unknown = self._agreement.settle(doubt=not self._batches.covers(form, sizes))
        envelope = None if unknown else self._agreement.envelope()
        self._follow(Course(self.rulebook, cautious.accumulation, envelope))
        self._watching = True
        try:
            yield
        finally:
            self._watching, self._course = False, cautious
        footprints = [call.plan.footprint(call.sizes) for call in self._calls]
        self._agreement.note(footprints, self._resident_bytes(parameters))
        if unknown:
            self._agreement.settle()
        self._batches.add(form, sizes)

    def _follow(self, course: Course) -> None:
        if course != self._last or self._faults != self.peers.roll.faults:
            self.endpoint.forget_gathered()
        self._course = self._last = course
        self._faults = self.peers.roll.faults

    def _resident_bytes(self, parameters: dict[str, nn.Parameter]) -> int:
        """Parameters, optimizer state, and the gradients of earlier steps."""
        deferring = set().union(*(call.plan.held | call.plan.finished for call in self._calls))
        total = 0.0
        for name, parameter in parameters.items():
            own = padded_bytes(parameter)
            total += own * (1 + self._optimizer_state * parameter.requires_grad)
            if name in deferring:
                total += parameter.numel() * parameter.itemsize
            elif parameter.grad is not None:
                total += own
        return int(total)
