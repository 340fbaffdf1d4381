"""Accelerate's Accelerator, which compiles its models where the stock one wraps them in DDP."""

import copy
import dataclasses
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
from regraft._compat import private
from regraft._config.dumps import Folder
from regraft._config.rule_set import RuleSets
from regraft._integrations.accelerator_state import States
from regraft._model.optimizers import parameters_of
from regraft._model.state import settle
from regraft._model.wrappers import OWN_OPTIMIZER
from regraft._support.errors import Error

_KINDS = ("NO", "MULTI_CPU", "MULTI_GPU")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, whose `prepare` compiles each model with `rules`, `options` and
    `mesh`, unless it is compiled already."""

    step: int
    _saves_state = True

    def __init__(
        self,
        *arguments: Any,
        rules: RuleSets | None = None,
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
        self, rules: RuleSets | None, options: Mapping[str, object] | None, mesh: DeviceMesh | None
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
        elif self._mesh is not None and {"tp", "sp", "pp"} & set(self._mesh.mesh_dim_names or ()):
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
        return _whole(model.state_dict(keep_vars=True), torch.Tensor)

    def save(self, obj: Any, *arguments: Any, **named: Any) -> None:
        """Only one rank writes, so all first gather what is distributed."""
        super().save(_whole(obj, DTensor), *arguments, **named)

    def save_state(self, output_dir: Folder | None = None, *_: Any, **__: Any) -> Path:
        """All ranks call it. Until it is done, the folder has its earlier state."""
        return self._states().save(output_dir)

    def load_state(self, input_dir: Folder | None = None, *_: Any, **__: Any) -> None:
        """On any number of ranks. It unpickles, so the folder must be one that you trust."""
        self.step = self._states().load(input_dir)

    def free_memory(self, *objects: Any) -> Any:
        if self._saves_state:  # a trainer calls it, and goes on with its models
            self.forget_models()
        return super().free_memory(*objects)

    def forget_models(self) -> None:
        self._compiled = []

    def _attach(self) -> None:
        for model in filter(_api.offloads_state, self._models):
            own = set(map(id, model.parameters()))
            for optimizer in set(self._plain_optimizers()) - set(self._attached):
                if not own.isdisjoint(map(id, parameters_of(optimizer))):
                    self._attached.add(_api.attach(model, optimizer))

    def _check_optimizers(self) -> None:
        if self._saves_state and not self._is_checked:
            known = {id(p) for model in self._models for p in model.parameters()}
            held = (p for each in self._plain_optimizers() for p in parameters_of(each))
            if any(isinstance(p, DTensor) and id(p) not in known for p in held):
                raise Error(
                    "an optimizer's model was left out of regraft.Accelerator's prepare, so "
                    "save_state would not save it: prepare the model too"
                )
        self._is_checked = True

    def _plain_optimizers(self) -> list[torch.optim.Optimizer]:
        return [each.optimizer for each in self._optimizers]

    def _states(self) -> States:
        self._check_optimizers()
        project = dataclasses.replace(self.project_configuration, automatic_checkpoint_naming=False)
        stock = self._as_stock({})
        vars(stock).update(_models=[], _optimizers=[], project_configuration=project)
        vars(stock).update(_save_model_state_pre_hook={}, _load_model_state_pre_hook={})
        return States(self, stock)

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


def _whole(values: Any, kind: type[torch.Tensor]) -> Any:
    """With a plain copy on the host of each tensor of that kind. Tied ones stay one."""
    copies = {}
    for value in private.tree_leaves(values):
        if isinstance(value, kind) and id(value) not in copies:
            own = value.detach()
            own = own.full_tensor() if isinstance(own, DTensor) else own
            copies[id(value)] = own.to("cpu", copy=True)
    return (
        private.tree_map(lambda value: copies.get(id(value), value), values) if copies else values
    )


def _has_only_tensors(data: object) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
