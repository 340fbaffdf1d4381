"""What the rules make of one parameter alone, which is how uncompiled code gets it."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from regraft._compat import private
from regraft._config.layouts import Layout
from regraft._config.rule_config import PlanKey
from regraft._config.rules import type_of
from regraft._distributed.collective_checker import Answer
from regraft._distributed.mesh_info import MeshInfo
from regraft._distributed.placement import local_part, padded_shape
from regraft._distributed.turns import Excerpt, Wish
from regraft._distributed.unshard import UNCOMPILED
from regraft._fx.fake_types import infer_types
from regraft._fx.writer import Call, GraphWriter, Source, Types
from regraft._planning.joiner import Joiner, placed
from regraft._planning.plan import Plan

_GRAPH = "uncompiled"


class Gathers:
    def __init__(
        self,
        plan_key: PlanKey,
        layout: Layout,
        mesh_info: MeshInfo,
        joiner: Joiner,
        batch_ranks: Sequence[int],
    ) -> None:
        self._plan_key, self._layout, self._label = plan_key, layout, joiner.label + UNCOMPILED
        self._device = mesh_info.device
        self._running = functools.partial(mesh_info.checker.running, sharing=batch_ranks)
        self._joiner = joiner
        self._plans: dict[tuple[str, object, str | None], Plan | None] = {}

    def of(
        self, name: str, parameter: torch.Tensor, accumulating: str | None
    ) -> "PlannedGather | None":
        """Nothing for one that has changed since the rules placed it."""
        if not isinstance(parameter, DTensor) or local_part(parameter).device.type != self._device:
            return None
        if (plan := self._known(name, parameter, None)) is None:
            return None
        reducing = self._known(name, parameter, accumulating)
        if reducing is None or plan.saved_count or reducing.saved_count:
            reducing = plan
        return PlannedGather((plan, reducing), self._joiner, self._running, name, parameter)

    def _known(self, name: str, parameter: DTensor, accumulating: str | None) -> Plan | None:
        if (key := (name, private.placing_of(parameter), accumulating)) not in self._plans:
            plan_key = dataclasses.replace(self._plan_key, accumulation=accumulating)
            with private.as_plain_tensors():
                self._plans[key] = self._plan(name, parameter, plan_key)
        return self._plans[key]

    def _plan(self, name: str, parameter: DTensor, plan_key: PlanKey) -> Plan | None:
        type = type_of(parameter, str(local_part(parameter).device))
        if self._layout.shapes.get(name) != type.shape:
            return None
        writer = GraphWriter(_GRAPH, "step", exact_strides=True)
        weight = writer.add_parameter(name, type, trainable=True)
        writer.add_return([weight])
        if parameter.is_floating_point() or parameter.is_complex():
            writer.add(Call("backward"))
            writer.add(Call("grad", [weight, *writer.add(Call("input"), "gradient", [type])]))
        rules, oracle = plan_key.rules(), functools.partial(infer_types, Types())
        module = Source([writer]).module(rules)
        fired, _ = rules.rewrite(module, self._layout.module, oracle, plan_key.conditions())
        plan = Plan(plan_key, module, _GRAPH, self._label, fired, None)
        taken: Any = plan.inputs[0].results[0].type
        return plan if taken.shape == padded_shape(parameter) else None


class PlannedGather:
    """One run of forward and then of backward, each by a plan of its own."""

    def __init__(
        self, plans: tuple[Plan, Plan], joiner: Joiner, running: Any, name: str, parameter: DTensor
    ) -> None:
        self._plans, self._joiner, self._running = plans, joiner, running
        self._name, self._parameter = name, weakref.ref[torch.Tensor](parameter)
        self._shape = padded_shape(parameter)
        self._saved: list[Any] = []

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        plan, _ = self._plans
        with self._announced(backward=False):
            whole, *self._saved = plan.forward([part], self._joiner.comm)
        return whole.detach()  # type: ignore[no-any-return]

    def reduce(self, gradient: torch.Tensor) -> torch.Tensor:
        (_, plan), given = self._plans, [*self._saved, gradient]
        lending = self._joiner.accumulation.lending_sums(plan.held, plan.finished, ())
        has_sum = plan.held or plan.finished
        with lending if has_sum else nullcontext(), self._announced(backward=True) as answer:
            (mean,) = plan.backward(given, self._joiner.comm)
        if plan.held:
            return gradient.new_zeros(self._shape)
        if answer is None or (turn := answer.turn()) is None or turn.claim is None:
            return mean.contiguous()  # type: ignore[no-any-return]
        self._joiner.keep({self._name: placed(self._parameter(), mean)}, turn.claim.wanted)
        return torch.zeros_like(mean, memory_format=torch.contiguous_format)

    def _announced(self, backward: bool) -> AbstractContextManager[Answer | None]:
        """The others could join in only with the model's own parameter."""

        def excerpt() -> Excerpt | None:
            is_own = self._joiner.parameters().get(self._name) is self._parameter()
            return self._plans[backward].for_others[backward]() if is_own else None

        fingerprint, names = self._plans[backward].fingerprints[backward], [self._name] * backward
        wish = Wish(self._joiner.label, excerpt, functools.partial(self._joiner.claim, names))
        return self._running(fingerprint, wish=wish) if fingerprint.phrases else nullcontext()
