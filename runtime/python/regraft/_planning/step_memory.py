"""Tells the engine's planner what a step consists of, and what else this rank holds meanwhile."""

import functools
import math
from collections.abc import Mapping, Sequence

import torch

from regraft._compat import private
from regraft._config.rule_config import PlanKey
from regraft._config.rules import parameters_graph
from regraft._distributed.placement import padded_bytes, part_shape
from regraft._engine import GlobalMemoryStats
from regraft._planning.plan import Plans, Sizes

Calls = Sequence[tuple[Plans, Sizes]]
Parameters = Mapping[str, torch.Tensor]


class StepMemory:
    """For one set of rules, and for the parameters as they are now."""

    def __init__(self, plan_key: PlanKey, parameters: Parameters, device: str | None) -> None:
        self._rules = plan_key.config.rules(plan_key.accumulation, cautious=False)
        graphs = (parameters_graph(parameters.items(), device, own) for own in (False, True))
        with private.as_plain_tensors():
            self._planner = self._rules.step_planner(*(each.module(self._rules) for each in graphs))
        self.objection = functools.lru_cache(self._planner.objection)

    def measure(
        self, plan_key: PlanKey, calls: Calls, parameters: Parameters
    ) -> tuple[int, GlobalMemoryStats]:
        footprints = [plans.of(plan_key, sizes).footprint(sizes) for plans, sizes in calls]
        held = _gradient_bytes(plan_key, calls, parameters)
        return self._planner.memory(plan_key.effort or 0, footprints, held)

    def resident(self, plan_key: PlanKey) -> int:
        return self._planner.memory(plan_key.effort or 0, [], 0)[0]

    def least_effort(self, plan_key: PlanKey, calls: Calls, parameters: Parameters) -> float:
        """From that of the key up."""
        given = [
            (
                plans.source.module(self._rules),
                plans.oracle,
                plan_key.conditions(plans.first.named(sizes)),
            )
            for plans, sizes in calls
        ]
        held = _gradient_bytes(plan_key, calls, parameters)
        return self._planner.least_effort(plan_key.effort or 0, given, held)


def _gradient_bytes(plan_key: PlanKey, calls: Calls, parameters: Parameters) -> int:
    """Those of earlier steps, and the whole sums of an accumulation."""
    plans = [each.of(plan_key, sizes) for each, sizes in calls]
    deferring = set().union(*(plan.held | plan.finished for plan in plans))
    total = 0
    with private.as_plain_tensors():
        for name, parameter in parameters.items():
            if name in deferring:
                total += math.prod(part_shape(parameter)) * parameter.itemsize
            elif parameter.grad is not None:
                total += padded_bytes(parameter)
    return total
