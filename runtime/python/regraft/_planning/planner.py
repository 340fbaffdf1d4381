"""Chooses the plan of each step of a model, alike on all ranks.

A step with inputs larger than any before, on any rank, runs cautiously. The ranks then agree on
what it needed, and later steps save no more than they must, or spend the rest of the budget.
"""

import contextlib
import dataclasses
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from regraft._compat import private
from regraft._config.layouts import Layout, Layouts
from regraft._config.rule_config import PlanKey, RuleConfig
from regraft._distributed import history
from regraft._distributed.buffers import Buffers
from regraft._distributed.collective_checker import Answer, CollectiveFingerprint
from regraft._distributed.mesh_info import MeshInfo
from regraft._distributed.placement import is_spread, padded_bytes
from regraft._distributed.shared_batch import SharedBatch
from regraft._model.modules import stored_parameters
from regraft._model.offload import OffloadManager
from regraft._planning.accumulation import Accumulation
from regraft._planning.gathers import Gathers, PlannedGather
from regraft._planning.joiner import Joiner
from regraft._planning.memory_stats import Batches, MemoryAgreement, describe_batch
from regraft._planning.plan import Plans, Sizes
from regraft._planning.step_log import StepLog
from regraft._planning.step_memory import StepMemory
from regraft._planning.step_timer import StepTimer
from regraft._runtime import CommContext, HeldResults


class _Call(NamedTuple):
    plans: Plans
    sizes: Sizes
    backward: Callable[[], object]
    """Gives None unless what the call saved is still held."""


class Planner:
    def __init__(
        self,
        config: RuleConfig,
        layouts: Layouts,
        mesh_info: MeshInfo,
        model: nn.Module | None,
        comm: CommContext | None = None,
        label: str | None = None,
    ) -> None:
        """`label` tells this model's collectives from another's. By default it is numbered."""
        self.mesh_info, self.layouts = mesh_info, layouts
        self.routed_runs = 0
        """How many forward runs have sent rows to experts. It is the same on all ranks."""
        self._model = weakref.ref(model) if model is not None else lambda: None
        self.comm = comm or mesh_info.new_comm()
        self.accumulation = Accumulation(self.comm, self.parameters)
        self.offload_manager = OffloadManager(
            config.given.options().get("offload_dir", ""), mesh_info.checker
        )
        number = next(mesh_info.checker.models) if label is None else 0
        self.label = label or f" in model {number}" * (number > 1)
        self.joiner = Joiner(
            self.label, self.comm, mesh_info.device, self.accumulation, self.parameters
        )
        mesh_info.checker.joiners.add(self.joiner)
        self._buffers = Buffers(mesh_info, self._model)
        self._faults = mesh_info.checker.faults
        self.step_timer: StepTimer | None = None
        self.log = StepLog()
        self.held_results = HeldResults()
        """What the model's graphs have precomputed."""
        if model is not None:  # this object lies in cycles, and so outlives the model
            weakref.finalize(model, self.held_results.clear).atexit = False  # type: ignore[misc]
        self._calls: list[_Call] = []
        self._call_count = 0
        self._stepping: dict[str, int] = {}
        """The id of each parameter at the last training step."""
        self._watching = self._unknown = self._unsure = False
        self._proposal: Answer | None = None
        self._agreement = MemoryAgreement(mesh_info.checker, _no_objection, 0.0)
        self.adopt(config)

    def adopt(self, config: RuleConfig) -> None:
        """Plans all graphs again, from their next call."""
        self.config = config
        self._saves = config.given.heeds_effort() and config.budget != "min"
        self._accumulating: str | None = None
        self._memories: dict[object, StepMemory] = {}
        self._least_effort = 0.0
        objection = _no_objection if config.budget == "min" else self._memory().objection
        if self._saves:  # what the parameters take alone
            self._least_effort = self._memory().least_effort(self._lean(0.0), [], self.parameters())
        effort = max(self._least_effort, self._agreement.effort())
        self._agreement = MemoryAgreement(self.mesh_info.checker, objection, effort)
        baseline = self._lean(self._least_effort)
        layout = self.layouts.of(baseline)
        self.batch_ranks = self.mesh_info.members(layout.batch_group)
        """Those that share the work on this rank's batch."""
        self._shares_batch = len(self.batch_ranks) > 1
        self._shared_batch = SharedBatch(self.mesh_info, self.batch_ranks)
        self.joiner.rules = config.given
        self._gathers = Gathers(baseline, layout, self.mesh_info, self.joiner, self.batch_ranks)
        options = config.given.options() | {"offload_dir": None, "stage": None}
        self.joiner.setting = f"{self.label} {zlib.crc32(config.given.contents())} {options}"
        self._batches = Batches()
        self._plan_key = self._last = self._agreed()
        self._arrange()

    def follow_layouts(self, layouts: Layouts) -> None:
        """Those of the model's new parameters."""
        self.layouts = layouts
        self.held_results.clear()
        self.comm.forget_gathered()
        self.adopt(self.config)

    def claim_progress(self) -> bool:
        """Whether this rank is the one to show what is compiled in this call of the model."""
        return self.mesh_info.checker.is_first_to(f"show call {self._call_count}{self.label}")

    def parameters(self) -> dict[str, nn.Parameter]:
        return {} if (model := self._model()) is None else dict(stored_parameters(model))

    def model_name(self) -> str:
        return "" if (model := self._model()) is None else type(model).__name__

    def batch_groups(self) -> list[list[int]]:
        return self.mesh_info.groups(self.layout().batch_group)

    def make_room(self, other: nn.Module) -> None:
        """For another model's parameters on this device, where the budget follows from that."""
        if self.config.budget == "auto":
            with private.as_plain_tensors():
                taken = sum(padded_bytes(parameter) for _, parameter in stored_parameters(other))
            self.adopt(self.config.beside(taken))

    def resident_bytes(self) -> int:
        """What the parameters and the optimizer's state are planned to take."""
        return self._memory().resident(self._agreed())

    def can_hold_whole(self) -> bool:
        """Whether all weights can be gathered at once, with as much room again beside them."""
        layout, budget = self.layout(), self.config.budget_bytes()
        with private.as_plain_tensors():
            needed = sum(
                parameter.numel() * layout.dtypes.get(name, parameter.dtype).itemsize
                for name, parameter in self.parameters().items()
                if is_spread(parameter) or name in layout.dtypes or name in layout.offloaded
            )
        return not needed or (budget is not None and self.resident_bytes() + 2 * needed <= budget)

    def layout(self) -> Layout:
        return self.layouts.of(self._agreed())

    def baseline_plan_key(self) -> PlanKey:
        """It neither saves nor spends, unless the budget is min. It stays the same from forward to
        backward."""
        return self._lean(self._least_effort)

    def note_recomputing(self) -> None:
        """Whenever weights are used. In backward, a reentrant checkpoint may then start a pass of
        its own, whose end the ranks must not take for that of this one."""
        if private.in_backward():
            self.mesh_info.checker.watch_pass()
            self.accumulation.open_sums()

    def gather(self, name: str, parameter: torch.Tensor) -> PlannedGather | None:
        """For uncompiled code."""
        self.note_recomputing()
        is_own = self._stepping.get(name) == id(parameter)
        is_own &= self._accumulating == "finish" or self.accumulation.is_holding()
        return self._gathers.of(name, parameter, self._accumulating if is_own else None)

    def begin_call(self, plans: Plans, sizes: Sizes, backward: object) -> PlanKey:
        """A checkpoint runs a graph twice, and both runs must save the same values."""
        self.note_recomputing()
        self._choose_plan_key()
        self.accumulation.notice_writes()
        hooked = private.hooks_saved_tensors()
        if self._watching:
            self._calls.append(
                _Call(plans, sizes, (lambda: None) if hooked else weakref.ref(backward))
            )
        unsure, self._unsure = self._unsure, False
        if hooked:
            return self.baseline_plan_key()
        # A graph with all the weights is most likely the whole step, whose needs are then known.
        if unsure and all(
            n in plans.parameters for n, p in self.parameters().items() if p.requires_grad
        ):
            self._note_need()
            proposal = self._agreement.propose(is_optional=True)
            if proposal.turn() is None:  # or else another rank's graph breaks
                self._agreement.settle(proposal)
                self._follow(self._agreed())
        return self._plan_key

    @contextlib.contextmanager
    def step(self, model: nn.Module, arguments: object) -> Iterator[None]:
        """Around each call of the model."""
        checker = self.mesh_info.checker
        self._call_count += 1
        trains = not self._watching and torch.is_grad_enabled() and not private.in_backward()
        # With whole weights, one rank may evaluate alone, or take more steps inside no_sync.
        reduces = self.config.budget != "min" or not self.accumulation.is_holding()
        one_batch = self._shares_batch and (trains or bool(self.layout().divided))
        parameters = self.parameters() if trains or self.mesh_info.has_mesh else {}
        shared = (trains and reduces) or one_batch or any(map(is_spread, parameters.values()))
        setting = CollectiveFingerprint(self.joiner.setting, str(self.accumulation.is_holding()))
        with checker.calling_model(setting) if shared else contextlib.nullcontext():
            if shared and not model.training and not private.in_backward():
                self._buffers.share()
            checks = one_batch and not private.in_backward()
            contents = self._shared_batch.begin(model, arguments) if checks else None
            self._arrange()
            with (
                self.log.training(parameters) if trains else contextlib.nullcontext(),
                self._training_step(model, arguments) if trains else contextlib.nullcontext(),
            ):
                yield
                if shared:
                    self._end_forward(parameters, contents)
        if shared:
            self.expect_written_buffers(model)

    def _end_forward(
        self, parameters: Mapping[str, torch.Tensor], contents: Callable[[], int] | None
    ) -> None:
        checker, end = (
            self.mesh_info.checker,
            CollectiveFingerprint(f"the end of forward{self.label}"),
        )
        digest = history.combined(parameters.values())
        if contents is None:
            figures = checker.post(end, [digest]).by_rank()
        else:
            figures = self._shared_batch.compare(end, contents(), digest)
        history.require_alike(checker, parameters, figures[:, -1])

    def expect_written_buffers(self, model: nn.Module) -> None:
        """Of a forward pass that all ranks run."""
        if self.mesh_info.count > 1 and model.training and not private.in_backward():
            self._buffers.due = True
            self.mesh_info.checker.after_next_backward(self._buffers.share)

    @contextlib.contextmanager
    def _training_step(self, model: nn.Module, arguments: object) -> Iterator[None]:
        if self.step_timer is not None:
            self.step_timer.next_step()
        self.offload_manager.expect_optimizer(self.layout())
        self._accumulating = self.accumulation.begin_step()
        parameters = self.parameters()
        self._stepping = {name: id(parameter) for name, parameter in parameters.items()}
        if self.config.budget == "min":
            self._follow(PlanKey(self.config, self._accumulating))
            yield
            return
        self._calls = [call for call in self._calls if call.backward() is not None]
        form, sizes = describe_batch(arguments)
        held = sum(parameter.grad is not None for parameter in parameters.values())
        with private.as_plain_tensors():
            trained = sum(parameter.requires_grad for parameter in parameters.values())
        form = (
            form,
            self._accumulating,
            model.training,
            torch.is_autocast_enabled(self.mesh_info.device),
        )
        sizes += [held, trained, len(self._calls)]
        # The answer travels while Dynamo looks for the graph.
        self._proposal = self._agreement.propose(doubt=not self._batches.covers(form, sizes))
        self._watching = True
        try:
            yield
            self._choose_plan_key()
        finally:
            self._watching = self._unsure = False
            self._proposal, self._plan_key = None, self._agreed()
        self._note_need()
        if self._unknown:
            self._agreement.settle()
        self._batches.add(form, sizes)

    def _choose_plan_key(self) -> None:
        proposal, self._proposal = self._proposal, None
        if proposal is not None:
            self._unknown = self._agreement.settle(proposal)
            cautious = PlanKey(self.config, self._accumulating)
            self._follow(cautious if self._unknown else self._agreed(self._agreement.stats()))
            self._unsure = self._unknown and self._saves

    def _lean(self, effort: float) -> PlanKey:
        return PlanKey(self.config, self._accumulating, None, effort if self._saves else None)

    def _agreed(self, stats: tuple[int, int, float] | None = None) -> PlanKey:
        return dataclasses.replace(self._lean(self._agreement.effort()), stats=stats)

    def _follow(self, plan_key: PlanKey) -> None:
        if plan_key != self._last or self._faults != self.mesh_info.checker.faults:
            self.comm.forget_gathered()
        self._plan_key = self._last = plan_key
        self._faults = self.mesh_info.checker.faults
        self._arrange()

    def _arrange(self) -> None:
        """A plan is right wherever the parameters lie, so they follow only what was agreed."""
        self.offload_manager.arrange(self.layout(), self.parameters)

    def _note_need(self) -> None:
        memory, parameters, effort = self._memory(), self.parameters(), self._agreement.effort()
        calls = [(call.plans, call.sizes) for call in self._calls]
        peak, stats = memory.measure(self._lean(effort), calls, parameters)
        if self._saves and effort < 1 and memory.objection(effort, peak):
            effort = memory.least_effort(self._lean(effort), calls, parameters)
            peak, stats = memory.measure(self._lean(effort), calls, parameters)
        self._agreement.note(peak, stats, effort)

    def _memory(self) -> StepMemory:
        parameters = self.parameters()
        with private.as_plain_tensors():
            state = self._accumulating, *(p.requires_grad for p in parameters.values())
        if state not in self._memories:
            device = self.mesh_info.device if self.mesh_info.has_mesh else None
            self._memories[state] = StepMemory(self._lean(0.0), parameters, device)
        return self._memories[state]


def _no_objection(effort: float, peak: int) -> str | None:
    return None
