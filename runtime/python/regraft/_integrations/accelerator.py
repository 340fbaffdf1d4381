"""Accelerate's Accelerator, which compiles its models where the stock one wraps them in DDP."""

import copy
import dataclasses
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import accelerate
import torch
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import recursively_apply
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from regraft import _api
from regraft._checkpoint.drafts import replace_folder, restore_folders
from regraft._checkpoint.resume import load_states, save_states
from regraft._config.rule_set import RuleSets
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._model.optimizers import parameters_of
from regraft._model.state import checker_of, settle
from regraft._model.wrappers import OWN_OPTIMIZER
from regraft._support.errors import Error

DEFAULT_RULES = ("zero3", "schedule")
_STATE, _DRAFT, _SHARDS = "regraft", ".regraft-draft", "shards"
_KINDS = ("NO", "MULTI_CPU", "MULTI_GPU")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, whose `prepare` compiles each model with `rules`, `options` and
    `mesh`, unless it is compiled already."""

    step: int
    _saves_state = True

    def __init__(
        self,
        *arguments: Any,
        rules: RuleSets = DEFAULT_RULES,
        options: Mapping[str, object] | None = None,
        mesh: DeviceMesh | None = None,
        **named: Any,
    ) -> None:
        super().__init__(*arguments, **named)
        self._start(rules, options, mesh)

    @classmethod
    def take_over(cls, stock: Any, *settings: Any) -> Self:
        """For a trainer that has built the stock one, and saves checkpoints of its own."""
        stock.__class__ = cls
        stock._start(*settings)
        stock._saves_state = False
        return stock  # type: ignore[no-any-return]

    def _start(
        self, rules: RuleSets, options: Mapping[str, object] | None, mesh: DeviceMesh | None
    ) -> None:
        others = {
            self.distributed_type.name: self.distributed_type.name not in _KINDS,
            "a parallelism_config": self.parallelism_config is not None,
            "a dynamo backend": self.state.dynamo_plugin.backend.name != "NO",
        }
        if found := [name for name, is_set in others.items() if is_set]:
            raise Error(
                f"regraft takes the place of {found[0]}: leave that out of the arguments and of "
                "accelerate's configuration, and say what you want with rules and mesh"
            )
        self._rules, self._options, self._mesh = rules, options, mesh
        self._compiled: list[nn.Module] = []
        self._attached: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._is_checked = False

    def compile(self, model: nn.Module) -> None:
        """It takes its memory out of the budgets of the earlier models."""
        if not _api.is_compiled(model):
            mesh = self._mesh
            if mesh is None and self.num_processes > 1:
                mesh = init_device_mesh(self.device.type, (self.num_processes,))
            if (
                mesh is None
                and self.device_placement
                and not any(p.is_meta for p in model.parameters())
            ):
                model.to(self.device)
            _api.compile(model, self._rules, mesh, self._options)
            for earlier in self._compiled:
                _api.planner_of(earlier, "Accelerator").make_room(model)
        if not any(model is earlier for earlier in self._compiled):
            self._compiled.append(model)

    def prepare(self, *objects: Any, **named: Any) -> Any:
        for model in objects:  # first, as the data is divided by the models' mesh
            if isinstance(model, nn.Module):
                self.compile(model)
        return super().prepare(*objects, **named)

    def prepare_model(self, model: nn.Module, *_: Any, **__: Any) -> Any:
        """For evaluation, the stock one only adds mixed precision."""
        self.compile(model)
        if not any(model is earlier for earlier in self._models):
            if "_original_forward" in vars(model):  # it has that already
                self._models.append(model)
            else:
                super().prepare_model(model, device_placement=False, evaluation_mode=True)
        self._attach()
        return model

    def prepare_optimizer(self, optimizer: Any, *_: Any, **__: Any) -> Any:
        """Its state follows the parameters by itself."""
        prepared = super().prepare_optimizer(optimizer, device_placement=False)
        vars(prepared)[OWN_OPTIMIZER], self._is_checked = True, False
        self._attach()
        return prepared

    def prepare_data_loader(self, *arguments: Any, **named: Any) -> Any:
        """Ranks that share the work on a batch get the same batches."""
        groups = self.batch_groups()
        index = next(i for i, ranks in enumerate(groups) if self.process_index in ranks)
        own = {"num_processes": len(groups), "process_index": index, "dispatch_batches": False}
        stock = self._as_stock(own if len(groups) < self.num_processes else {})
        return stock.prepare_data_loader(*arguments, **named)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        count = len(self.batch_groups())
        if count < self.num_processes and prepared.step_with_optimizer and not self.split_batches:
            prepared.__class__, prepared.split_batches, prepared.batches = _ForBatches, True, count
        return prepared

    def gather_for_metrics(self, input_data: Any, *arguments: Any, **named: Any) -> Any:
        """A batch that several ranks share counts once."""
        firsts = [ranks[0] for ranks in self.batch_groups()]
        if len(firsts) == self.num_processes:
            return super().gather_for_metrics(input_data, *arguments, **named)

        def once(gathered: torch.Tensor) -> Any:
            return gathered.unflatten(0, (self.num_processes, -1))[firsts].flatten(0, 1)

        def gather(_: object, tensors: Any) -> Any:
            return recursively_apply(once, self.gather(tensors))

        as_objects = any((*arguments, *named.values())) or not _has_only_tensors(input_data)
        own = [] if as_objects and self.process_index not in firsts else input_data
        return self._as_stock({"gather": gather}).gather_for_metrics(own, as_objects)

    def batch_groups(self) -> list[list[int]]:
        """For each batch of a step, the ranks that get it."""
        if self._compiled:
            groups = _api.planner_of(self._compiled[0], "Accelerator").batch_groups()
            if sum(map(len, groups)) == self.num_processes:
                return groups
        elif self._mesh is not None and {"tp", "sp"} & set(self._mesh.mesh_dim_names or ()):
            raise Error("ranks of this mesh share batches: prepare the model before the data")
        return [[rank] for rank in range(self.num_processes)]

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return _api.no_sync(model) if _api.is_compiled(model) else super().no_sync(model)

    def backward(self, loss: torch.Tensor, **named: Any) -> None:
        self._check_optimizers()
        super().backward(loss, **named)

    def clip_grad_norm_(self, *arguments: Any, **named: Any) -> Any:
        norm = super().clip_grad_norm_(*arguments, **named)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """All ranks call it, and each gets the whole weights, in the host's memory."""
        settle(model)
        state, whole = model.state_dict(keep_vars=True), dict[int, torch.Tensor]()
        for name, value in state.items():
            if isinstance(value, torch.Tensor):
                if id(value) not in whole:
                    own = value.detach()
                    own = own.full_tensor() if isinstance(own, DTensor) else own
                    whole[id(value)] = own.to("cpu", copy=True)
                state[name] = whole[id(value)]
        return state

    def save_state(
        self, output_dir: str | os.PathLike[str] | None = None, *_: Any, **__: Any
    ) -> Path:
        """All ranks call it. Until it is done, the folder has its earlier state."""
        self._check_optimizers()
        project, checker = self.project_configuration, checker_of(self._together().parameters())
        if project.automatic_checkpoint_naming:
            output_dir = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
        elif output_dir is None:
            raise Error("save_state needs a folder, unless checkpoints are named automatically")
        folder = Path(output_dir).expanduser()

        def begin() -> None:
            if project.automatic_checkpoint_naming and folder in self._numbered():
                raise Error(f"{folder}: error: it exists: set project_configuration.iteration")
            shutil.rmtree(folder / _DRAFT, ignore_errors=True)

        def publish() -> None:
            replace_folder(folder / _STATE, folder / _DRAFT)
            if project.automatic_checkpoint_naming and project.total_limit is not None:
                others = [other for other in self._numbered() if other != folder]
                for old in others[: max(len(others) + 1 - project.total_limit, 0)]:
                    shutil.rmtree(old)

        checker.on_first("the start of save_state", begin)
        save_states(
            self._together(), self._plain_optimizers(), folder / _DRAFT / _SHARDS, self.step
        )
        with checker.telling_of_failure():
            self._without_models().save_state(folder / _DRAFT)
            for hook in self._save_model_state_pre_hook.values():
                hook(self._models, [model.state_dict() for model in self._models], str(folder))
        checker.announce(CollectiveFingerprint("the end of save_state's draft"))
        checker.on_first("the end of save_state", publish)
        project.iteration += 1
        return folder

    def load_state(
        self, input_dir: str | os.PathLike[str] | None = None, *_: Any, **__: Any
    ) -> None:
        """On any number of ranks. It unpickles, so the folder must be one that you trust."""
        self._check_optimizers()
        checker = checker_of(self._together().parameters())

        def find() -> Path:
            if input_dir is None and not self.project_configuration.automatic_checkpoint_naming:
                raise Error("load_state needs a folder, unless checkpoints are named automatically")
            latest = [Path(self.project_dir or "", "checkpoints"), *self._numbered()][-1]
            restore_folders(folder := Path(input_dir or latest).expanduser())
            if not (folder / _STATE).is_dir():
                raise Error(
                    f"{folder}: error: there is no state that regraft.Accelerator saved: start "
                    "from weights alone with regraft.load"
                )
            return folder

        folder = checker.on_first("the start of load_state", find)
        with checker.telling_of_failure():
            for hook in self._load_model_state_pre_hook.values():
                hook(list(self._models), str(folder))
        self.step = load_states(
            self._together(), self._plain_optimizers(), folder / _STATE / _SHARDS
        )
        with checker.telling_of_failure():
            self._without_models().load_state(str(folder / _STATE))
        checker.announce(CollectiveFingerprint("the end of load_state"))

    def free_memory(self, *objects: Any) -> Any:
        if self._saves_state:  # a trainer calls it, and goes on with its models
            self.forget_models()
        return super().free_memory(*objects)

    def forget_models(self) -> None:
        self._compiled = []

    def _numbered(self) -> list[Path]:
        """The whole checkpoints that were named automatically, the oldest first."""
        states = Path(self.project_dir or "", "checkpoints").glob(f"checkpoint_*/{_STATE}")
        folders = (s.parent for s in states if re.fullmatch(r"checkpoint_\d+", s.parent.name))
        return sorted(folders, key=lambda folder: int(folder.name.partition("_")[2]))

    def _attach(self) -> None:
        for model in filter(_api.offloads_state, self._models):
            own = set(map(id, model.parameters()))
            for optimizer in set(self._plain_optimizers()) - set(self._attached):
                if not own.isdisjoint(map(id, parameters_of(optimizer))):
                    self._attached.add(_api.attach(model, optimizer))

    def _check_optimizers(self) -> None:
        if self._saves_state and not self._is_checked:
            known = set(map(id, self._together().parameters()))
            held = (p for each in self._plain_optimizers() for p in parameters_of(each))
            if any(isinstance(p, DTensor) and id(p) not in known for p in held):
                raise Error(
                    "an optimizer's model was left out of regraft.Accelerator's prepare, so "
                    "save_state would not save it: prepare the model too"
                )
        self._is_checked = True

    def _together(self) -> nn.Module:
        return nn.ModuleList(self._models)

    def _plain_optimizers(self) -> list[torch.optim.Optimizer]:
        return [each.optimizer for each in self._optimizers]

    def _without_models(self) -> Any:
        """It saves and loads the schedulers, the generators and what was registered."""
        project = dataclasses.replace(self.project_configuration, automatic_checkpoint_naming=False)
        stock = self._as_stock({})
        vars(stock).update(_models=[], _optimizers=[], project_configuration=project)
        vars(stock).update(_save_model_state_pre_hook={}, _load_model_state_pre_hook={})
        return stock

    def _as_stock(self, members: dict[str, Any]) -> Any:
        """It shares all with this one, but for these members."""
        stock = copy.copy(self)
        stock.__class__ = type("Accelerator", (accelerate.Accelerator,), members)
        return stock


class _ForBatches(AcceleratedScheduler):  # type: ignore[misc]
    """The stock one takes a step for each rank, and this one for each of the ranks' batches."""

    batches: int

    def step(self, *arguments: Any, **named: Any) -> None:
        for _ in range(self.batches if self.gradient_state.sync_gradients else 1):
            super().step(*arguments, **named)


def _has_only_tensors(data: object) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
