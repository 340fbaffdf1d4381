"""Transformers' Trainer on regraft. It overrides methods that transformers keeps private."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import load as load_state
from torch.distributed.checkpoint.state_dict_saver import save as save_state
from torch.distributed.tensor import DTensor
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from regraft import _api
from regraft._errors import Error
from regraft._export import export
from regraft._load import load
from regraft._rule_set import RuleSets

_OPTIMIZER = "optimizer"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, which compiles its model with `rules` and `options` unless that is
    compiled already."""

    def __init__(
        self,
        model: torch.nn.Module,
        args: Any,
        *others: Any,
        rules: RuleSets = ("zero3", "schedule"),
        options: Mapping[str, object] | None = None,
        **named: Any,
    ) -> None:
        for setting in ("deepspeed", "fsdp", "torch_compile"):
            if getattr(args, setting):
                raise Error(
                    f"regraft.Trainer takes the place of {setting}: leave that argument out"
                )
        if args.n_gpu > 1:
            raise Error("regraft.Trainer needs one process for each GPU: start it with torchrun")
        if not _api.is_compiled(model):
            _api.compile(
                model if args.world_size > 1 else model.to(args.device), rules, options=options
            )
        super().__init__(model, args, *others, **named)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.prepare_model = lambda model, *_, **__: model
        self.accelerator.no_sync = _api.no_sync

    def create_optimizer(self, *others: Any, **named: Any) -> Any:
        optimizer = super().create_optimizer(*others, **named)
        if _api.offloads_state(self.model):
            _api.attach(self.model, getattr(optimizer, "optimizer", optimizer))
        return optimizer

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> Any:
        return self.accelerator.autocast()  # which preparing the model would have wrapped it in

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *others: Any, **named: Any
    ) -> Any:
        """The last file of a checkpoint is its state, so one that was cut short is passed over."""
        if resume_from_checkpoint is True:
            states = Path(self.args.output_dir).glob(f"checkpoint-[0-9]*/{TRAINER_STATE_NAME}")
            by_step = {int(s.parent.name.partition("-")[2]): str(s.parent) for s in states}
            if not by_step:
                raise Error(f"{self.args.output_dir}: error: there is no whole checkpoint")
            resume_from_checkpoint = by_step[max(by_step)]
        return super().train(resume_from_checkpoint, *others, **named)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = output_dir or self.args.output_dir
        export(self.model, folder)
        if self.args.should_save:
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Compiling has done so."""

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_state(self._optimizer_state(), checkpoint_id=Path(output_dir, _OPTIMIZER))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if not Path(checkpoint, _OPTIMIZER).is_dir():
            raise Error(
                f"{checkpoint}: error: there is no optimizer state that regraft.Trainer saved: "
                "start from its weights alone with regraft.load"
            )
        load_state(state := self._optimizer_state(), checkpoint_id=Path(checkpoint, _OPTIMIZER))
        set_optimizer_state_dict(self.model, self.optimizer.optimizer, state)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME)))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: object = None) -> None:
        load(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        load(self.model, self.state.best_model_checkpoint)

    def _optimizer_state(self) -> dict[str, Any]:
        return get_optimizer_state_dict(self.model, self.optimizer.optimizer)
