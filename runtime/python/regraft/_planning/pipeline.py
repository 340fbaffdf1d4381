"""What a call of a graph decides for its pipeline: how many micro-batches, and whether backward may
run within forward. All ranks decide alike, as their collectives follow from it."""

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.placement import stamp
from regraft._distributed.random_states import RandomStates
from regraft._engine import evaluate
from regraft._planning.plan import Plan, Plans, Sizes
from regraft._planning.planner import Planner
from regraft._support.errors import Error
from regraft._support.log import log

LOSS_ALONE = "loss_alone"
_COUNT = "micro_batches"
_ROWS = CollectiveFingerprint("the choice of micro-batches")
_TANGENTS = CollectiveFingerprint("the question whether only the loss has a gradient")


def fitting_count(wanted: int, rows: int) -> int:
    """The least divisor of the rows from `wanted` up, so that no micro-batch is larger for it."""
    return next((count for count in range(wanted, rows) if rows % count == 0), max(rows, 1))


class Pipeline:
    def __init__(self, planner: Planner, plans: Plans) -> None:
        self._planner, self._plans = planner, plans
        # Without a pipeline's rules, a tag of that name is the user's own.
        inputs = plans.first.inputs if _COUNT in planner.config.given.options() else []
        tags = next((node.tags for node in inputs if "batch" in node.tags), {})
        self._rows = tags["batch"].shape[0] if tags else None
        self._is_loss_alone = True
        if "undivided" in tags and planner.layout().stages:
            warnings.warn(
                f"regraft cannot divide {tags['undivided']} into micro-batches, so the stages of "
                "the pipeline wait for each other",
                stacklevel=1,
            )

    def prepare(self, sizes: Sizes) -> None:
        """Sets the options of this call's plans."""
        if self._rows is None:
            return
        planner, options = self._planner, dict[str, object]()
        rows = [evaluate(self._rows, self._plans.first.named(sizes))]
        if len(planner.batch_ranks) < planner.mesh_info.count:
            rows = planner.mesh_info.checker.post(_ROWS, rows).by_rank()[:, 0].tolist()
        wanted = planner.config.given.options()[_COUNT]
        if (count := fitting_count(wanted, math.gcd(*map(int, rows)))) != wanted:
            options[_COUNT] = count
        if not self._is_loss_alone:
            options[LOSS_ALONE] = False
        self._plans.options = tuple(options.items())

    def holds(self, plan: Plan, tangents: Sequence[Any], missing: Collection[int]) -> bool:
        """Whether what the plan took for granted in forward has come true on all ranks."""
        absent = {i for i, node in enumerate(plan.tangents) if "absent" in node.tags}
        figures = [float(bool(absent.difference(missing))), 0.0, 0.0]
        if self._planner.layout().experts:  # an expert has served other ranks' losses
            loss = next(i for i, node in enumerate(plan.tangents) if "at_once" in node.tags)
            scale = 0.0 if loss in missing else float(tangents[loss].nan_to_num())
            figures[1:] = scale, -scale
        checker = self._planner.mesh_info.checker
        checker.join_pass()
        broken, most, least = checker.announce(_TANGENTS, figures)
        return not broken and most == -least

    def patient_plan(self, plan: Plan, sizes: Sizes) -> Plan:
        """The one whose backward waits for its tangents, which all later calls take too."""
        log.info("more than the loss has a gradient, so backward now follows all of forward")
        self._is_loss_alone = False
        self._plans.options = tuple((dict(plan.key.options) | {LOSS_ALONE: False}).items())
        return self._plans.of(plan.key, sizes)


def relies_on_loss(plan: Plan) -> bool:
    """Whether its forward is right only if `holds` later says so."""
    is_at_once = any("at_once" in node.tags for node in plan.tangents)
    return is_at_once and bool(plan.rules.options()[LOSS_ALONE])


class Replay:
    """What it takes to run a call's forward again."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._inputs = list(inputs)
        self._stamps = self._current_stamps()
        self._random_states = RandomStates({x.device for x in self._tensors() if x.is_cuda})

    @contextmanager
    def repeating(self) -> Iterator[list[Any]]:
        """Gives the inputs, while the generators are as they were."""
        if self._current_stamps() != self._stamps:
            raise Error(
                "a weight or an input has changed between forward and backward, and an output "
                f"besides the loss has a gradient: compile with the option {LOSS_ALONE}=False"
            )
        with self._random_states.restored():
            yield list(self._inputs)

    def _tensors(self) -> list[torch.Tensor]:
        return [x for x in self._inputs if isinstance(x, torch.Tensor)]

    def _current_stamps(self) -> list[tuple[int, int]]:
        return list(map(stamp, self._tensors()))
