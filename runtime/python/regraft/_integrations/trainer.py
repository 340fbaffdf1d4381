"""Transformers' Trainer on regraft. It overrides methods that transformers keeps private."""

import functools
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import rotate_checkpoints

from regraft._checkpoint.drafts import is_weights, replace_folder, restore_folders
from regraft._checkpoint.export import export_with
from regraft._checkpoint.load import load
from regraft._checkpoint.optimizer_state import check_optimizer, optimizer_state, restore_optimizer
from regraft._checkpoint.resume import save_together
from regraft._checkpoint.shards import Shards
from regraft._distributed.collective_checker import CollectiveChecker, CollectiveFingerprint
from regraft._integrations.accelerator import Accelerator
from regraft._integrations.deepspeed_loop import Loop, unguarded
from regraft._integrations.trainer_settings import Settings, take_settings, taking_settings
from regraft._integrations.training_arguments import chosen_by, refuse_twice
from regraft._model.state import adapters_of, checker_of, state_of
from regraft._support.errors import Error

_OPTIMIZER, _DRAFT = "optimizer", ".regraft-draft"
_OWN_FILE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state(_\d+)?|adapter_(model|config))(\.\w+)?"
)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, which compiles its models with the further arguments `rules`,
    `options` and `mesh`, unless they are compiled already. `loop` is from
    `regraft.from_deepspeed_config`. It mixes with subclasses of the stock one in either order."""

    optimizer: Any
    lr_scheduler: Any
    _settings: Settings
    _draft: str | None = None
    """While a checkpoint is saved, this stands in for the output folder."""

    def __init_subclass__(cls, **named: Any) -> None:
        super().__init_subclass__(**named)
        if not issubclass(cls.__bases__[0], Trainer):
            cls.__bases__ = (taking_settings(), *cls.__bases__)

    def __init__(self, *given: Any, **named: Any) -> None:
        others, named = take_settings(self, given, named)
        super().__init__(*others, **named)
        if self._loop is not None:
            refuse_twice(self._loop, "optimizer", self.optimizer or self.optimizer_cls_and_kwargs)
            refuse_twice(self._loop, "scheduler", self.lr_scheduler)

    @property
    def _loop(self) -> Loop | None:
        return self._settings.loop

    def create_accelerator_and_postprocess(self) -> None:
        """By now a subclass has loaded the model, and added its adapters."""
        super().create_accelerator_and_postprocess()
        own = self._settings
        Accelerator.take_over(self.accelerator, own.rules, own.options, own.mesh)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        if self.model is not None:
            self.accelerator.compile(self.model)

    def call_model_init(self, *given: Any, **named: Any) -> Any:
        self.accelerator.forget_models()
        self.accelerator.compile(model := super().call_model_init(*given, **named))
        return model

    def get_total_train_batch_size(self, args: Any) -> int:
        sharing = len(self.accelerator.batch_groups()[0])
        return int(super().get_total_train_batch_size(args)) // sharing

    def create_optimizer(self, *others: Any, **named: Any) -> Any:
        if self.optimizer is None and self._loop and self._loop.optimizer:
            # DeepSpeed has one group, so biases and norms decay too.
            trained = [p for p in self.model.parameters() if p.requires_grad]
            self.optimizer = self._loop.optimizer.build(trained, chosen_by(self.args))
        return super().create_optimizer(*others, **named)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self._loop and self._loop.scheduler:
            chosen = chosen_by(self.args) | {
                "total_num_steps": num_training_steps,
                "warmup_num_steps": self.args.get_warmup_steps(num_training_steps),
            }
            self.lr_scheduler = self._loop.scheduler.build(optimizer or self.optimizer, chosen)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *others: Any, **named: Any
    ) -> Any:
        """A folder without the trainer's state is no whole checkpoint, and is passed over."""
        run = Path(self.args.output_dir)
        if hasattr(self.args, "num_generations") and len(self.accelerator.batch_groups()[0]) > 1:
            raise Error(
                f"{type(self).__name__} samples other texts on each rank, so ranks cannot share a "
                "batch: give it a mesh without tp and sp"
            )
        if resume_from_checkpoint:
            parent = run if resume_from_checkpoint is True else Path(resume_from_checkpoint).parent
            self._checker().on_first("looking for checkpoints", lambda: restore_folders(parent))
        if resume_from_checkpoint is True:
            states = run.glob(f"checkpoint-*/{TRAINER_STATE_NAME}")
            folders = {s.parent.name.partition("-")[2]: str(s.parent) for s in states}
            if not (steps := list(filter(str.isdecimal, folders))):
                raise Error(f"{self.args.output_dir}: error: there is no whole checkpoint")
            resume_from_checkpoint = folders[max(steps, key=int)]
        with unguarded(self.model):
            return super().train(resume_from_checkpoint, *others, **named)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        def write_more(draft: Path) -> None:
            if self.processing_class is not None:
                self.processing_class.save_pretrained(draft)
            torch.save(self.args, draft / TRAINING_ARGS_NAME)

        export_with(self.model, Path(output_dir or self.args.output_dir), write_more)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Compiling has done so."""

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        if self._loop and self._loop.checks_overflow and (self._loop.bf16 or self.args.bf16):
            # That is how accelerate tells the scheduler to wait.
            vars(self.optimizer)["_is_overflow"] = overflows = not math.isfinite(norm)
            if overflows:
                model.zero_grad()
        return norm

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        """Transformers writes it to a draft, where it finds no other checkpoint to name as the best
        or to remove. That is left until the draft is in its place."""
        run, name = self._get_output_dir(trial), f"checkpoint-{self.state.global_step}"
        drafts = Path(run, _DRAFT)
        self._checker().on_first(
            "saving a checkpoint", lambda: shutil.rmtree(drafts, ignore_errors=True)
        )
        self._draft = str(drafts)
        try:
            with self._checker().telling_of_failure():
                super()._save_checkpoint(model, trial)
        finally:
            self._draft = None
        self._checker().announce(CollectiveFingerprint("the end of a checkpoint's draft"))
        best = f"checkpoint-{self.state.best_global_step}"
        if best == name or Path(run, best).exists():
            self.state.best_model_checkpoint = os.path.join(run, best)

        def publish() -> None:
            self.state.save_to_json(drafts / name / TRAINER_STATE_NAME)
            _keep_foreign_files(Path(run, name), drafts / name)
            replace_folder(Path(run, name), drafts / name)
            shutil.rmtree(drafts, ignore_errors=True)
            if self.args.push_to_hub:
                self._push_from_checkpoint(os.path.join(run, name))
            limit, kept = self.args.save_total_limit, self.state.best_model_checkpoint
            rotate_checkpoints(run, limit, kept, use_mtime=True)

        self._checker().on_first("the end of saving a checkpoint", publish)

    def _get_output_dir(self, trial: Any) -> Any:
        return self._draft or super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._draft is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        parts = adapters_of(self.model).values() or [state_of(self.model)]
        exported = {id(tensor) for part in parts for tensor in part.values()}
        save_together(
            self.model,
            lambda: optimizer_state(self.model, self.optimizer.optimizer, exported),
            Path(output_dir, _OPTIMIZER),
        )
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
        with self._checker().telling_of_failure():
            shards = Shards(Path(checkpoint, _OPTIMIZER))
            check_optimizer(self.model, self.optimizer.optimizer, shards, ())
            restore_optimizer(self.model, self.optimizer.optimizer, shards, ())
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME)))
        self._checker().announce(CollectiveFingerprint("the end of resuming"))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: object = None) -> None:
        load(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        load(self.model, self.state.best_model_checkpoint)

    def _checker(self) -> CollectiveChecker:
        return checker_of(self.model.parameters())


def _keep_foreign_files(earlier: Path, draft: Path) -> None:
    """Such as those that a subclass has written to the checkpoint's folder."""
    for path in earlier.glob("*"):
        is_own = is_weights(path.name) or _OWN_FILE.fullmatch(path.name)
        if not is_own and not (draft / path.name).exists():
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, draft / path.name)
