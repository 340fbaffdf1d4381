"""Runs a rewritten graph on the native executor, and gives its outputs their history."""

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from regraft._compat import private
from regraft._distributed.collective_checker import Answer
from regraft._distributed.placement import local_part, pad
from regraft._distributed.turns import Claim, Wish
from regraft._fx.step import Step
from regraft._fx.tangents import Tangents
from regraft._ir.terms import TensorType
from regraft._planning.pipeline import Pipeline, Replay, relies_on_loss
from regraft._planning.plan import Plan, Plans, Sizes, Watch
from regraft._planning.planner import Planner
from regraft._planning.step_log import Run
from regraft._reporting.out_of_memory import explaining
from regraft._runtime import record_step
from regraft._support.errors import Error

_DIGESTS = 2**32
"""A remark holds the digest of the idle inputs, and above that the number of forward's run."""

_Placer = Callable[[torch.Tensor], torch.Tensor]


class Executable:
    """One of Dynamo's graphs, with a plan for each key that it has been run with."""

    def __init__(self, step: Step, planner: Planner, plans: Plans) -> None:
        self._planner, self._plans = planner, plans
        self._sources, self._constants = step.sources, step.constants
        self._targets, self._differentiable = step.gradients, step.differentiable
        self.plan = plans.first
        """The one that ran last."""
        inputs = dict(zip(step.sources, self.plan.inputs, strict=True))
        self._weights = {i: node.arguments[0] for i, node in inputs.items() if node.op == "param"}
        self._padded_rows: dict[int, Any] = {
            position: node.results[0].type.shape[0]
            for position, node in inputs.items()
            if "rows" in node.tags and isinstance(node.results[0].type, TensorType)
        }
        self._names = [self._weights.get(i, f"input {i}") for i in self._targets]
        self._trained = [self._weights[i] for i in self._targets if i in self._weights]
        self._orders, self._gradient_sources = step.tangent_orders, step.gradient_sources
        self._pipeline = Pipeline(planner, plans)

    def __call__(self, arguments: Sequence[Any], is_superseded: Callable[[], bool]) -> list[Any]:
        given = [*arguments, *self._constants]
        for position in self._weights:
            given[position] = local_part(given[position])
        for position, rows in self._padded_rows.items():
            given[position] = pad(given[position], rows)
        inputs = [given[source] for source in self._sources]
        del given
        sizes, targets = self.plan.sizes(inputs), [arguments[i] for i in self._targets]
        placers = [self._placer(*each) for each in zip(self._targets, targets, strict=True)]
        backward = functools.partial(self._backward, placers, is_superseded, sizes)
        self._pipeline.prepare(sizes)
        plan = self.plan = self._plans.of(
            self._planner.begin_call(self._plans, sizes, backward), sizes
        )
        replay = Replay(inputs) if relies_on_loss(plan) else None
        with self._running(plan, sizes, backward=False) as (watch, _):
            self._planner.routed_runs += plan.routes
            results = plan.forward(inputs, self._planner.comm, watch)
        route = self._planner.routed_runs * plan.routes
        count = len(results) - plan.saved_count
        # Autograd marks tensor objects, and a rewrite may have made an output any other value.
        outputs = [r.detach() if isinstance(r, torch.Tensor) else r for r in results[:count]]
        if self._differentiable:
            marked = zip((outputs[i] for i in self._differentiable), self._orders, strict=True)
            record_step(
                targets,
                [*marked],
                results[count:],
                lambda *got: backward(plan, replay, route, *got),
            )
        return outputs

    def _placer(self, position: int, target: torch.Tensor) -> _Placer:
        """What makes its gradient of the graph's, which may be that of a padded shard."""
        if not isinstance(target, DTensor):
            return lambda gradient: gradient
        rows = slice(len(local_part(target))) if position in self._padded_rows else ...
        return lambda gradient: private.placed_like(target, gradient[rows].contiguous())

    @private.never_compiled
    def _backward(
        self,
        placers: Sequence[_Placer],
        is_superseded: Callable[[], bool],
        sizes: Sizes,
        plan: Plan,
        replay: Replay | None,
        route: int,
        inputs: list[Any],
        missing: set[int],
    ) -> Sequence[torch.Tensor | None]:
        if is_superseded():
            return [None] * len(placers)
        if replay and not self._pipeline.holds(plan, inputs[plan.saved_count :], missing):
            del inputs[: plan.saved_count]
            plan = self._pipeline.patient_plan(plan, sizes)
            inputs[:0] = self._saved_again(plan, replay, sizes)
        unused = self._unused(absent := frozenset(missing))
        with self._planner.accumulation.lending_sums(plan.held, plan.finished, unused) as idle:
            results, idle_everywhere, turn = self._run_backward(
                plan, inputs, sizes, absent, idle, route
            )
        each = zip(placers, results, plan.gives, self._names, strict=True)
        gradients = {
            name: place(gradient) if given and name not in idle_everywhere else None
            for place, gradient, given, name in each
        }
        if turn is not None:
            means = {name: gradients[name] for name in self._trained}
            self._planner.joiner.keep(means, turn.wanted)
            gradients |= dict.fromkeys(means)
        return list(gradients.values())

    def _saved_again(self, plan: Plan, replay: Replay, sizes: Sizes) -> list[Any]:
        with replay.repeating() as inputs, self._running(plan, sizes, backward=False) as (watch, _):
            results = plan.forward(inputs, self._planner.comm, watch)
        return results[len(results) - plan.saved_count :]

    def _unused(self, absent: Tangents) -> list[str]:
        """The inputs whose gradients come from absent tangents alone."""
        pairs = zip(self._names, self._gradient_sources, strict=True) if absent else ()
        return [name for name, sources in pairs if sources and sources <= absent]

    def _run_backward(
        self,
        plan: Plan,
        inputs: list[Any],
        sizes: Sizes,
        absent: Tangents,
        idle: set[str],
        route: int,
    ) -> tuple[list[Any], set[str], Claim | None]:
        """Also gives those of the `idle` inputs that no other rank has a gradient for, and what was
        agreed if the others have only joined in."""
        with self._running(plan, sizes, backward=True, idle=idle, route=route) as (watch, answer):
            if route and answer and len(set(answer.by_rank()[:, -1] // _DIGESTS)) > 1:
                raise Error(
                    "the ranks are in the backward of different calls of the model, and an expert "
                    "can only return rows to the call that sent them: use the same calls' losses "
                    "on all ranks, if need be times zero"
                )
            results = plan.backward(inputs, self._planner.comm, watch, absent)
        if answer is not None and (turn := answer.turn()) is not None:
            return results, idle.difference(self._trained), turn.claim
        if answer is not None and len(set(answer.by_rank()[:, -1])) > 1:
            checker = self._planner.mesh_info.checker
            idle = set.intersection(*checker.collect("the unused weights", idle))
        return results, idle, None

    @contextlib.contextmanager
    def _running(
        self, plan: Plan, sizes: Sizes, backward: bool, idle: Collection[str] = (), route: int = 0
    ) -> Iterator[tuple[Watch, Answer | None]]:
        planner, fingerprint = self._planner, plan.fingerprints[backward]
        trained = [n for n in self._trained if n not in idle and n not in plan.held] * backward
        wish = Wish(
            planner.label,
            plan.for_others[backward],
            functools.partial(_claim, weakref.ref(planner.joiner), trained),
            plan.stand_in(backward, planner.comm),
        )
        if backward and plan.held and plan.fingerprints[False].phrases:
            planner.mesh_info.checker.join_pass()  # another rank's checkpoint may gather again
        remark = zlib.crc32("\n".join(sorted(idle)).encode()) + _DIGESTS * (route % 2**20)
        with (
            planner.mesh_info.checker.running(fingerprint, planner.batch_ranks, wish, remark)
            if fingerprint.phrases
            else nullcontext() as answer,
            planner.step_timer.timing(plan, sizes, backward)
            if planner.step_timer
            else nullcontext() as timer,
            explaining(planner, run := Run(plan, sizes, backward)),
            planner.log.running(run) as log,
        ):
            yield Watch(timer, log), answer


def _claim(joiner: Callable[[], Any], names: Sequence[str]) -> Claim:
    """The checker keeps a wish for its predictions, and must not keep the model by it."""
    return joiner().claim(names)  # type: ignore[no-any-return]
