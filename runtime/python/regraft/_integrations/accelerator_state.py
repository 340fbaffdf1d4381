"""Saves and loads all that an Accelerator has prepared, whole or not at all.

The models and optimizers are a sharded checkpoint. Accelerate itself writes the rest beside it.
"""

import json
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from regraft._checkpoint.drafts import replace_folder, restore_folders
from regraft._checkpoint.resume import load_states, save_states
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._model.state import checker_of
from regraft._support.errors import Error

_STATE, _DRAFT, _SHARDS, _SUMS = "regraft", ".regraft-draft", "shards", "checksums.json"


class States:
    def __init__(self, accelerator: Any, rest: Any) -> None:
        """`rest` is a stock one with no models, optimizers or hooks."""
        self._accelerator, self._rest = accelerator, rest
        self._project = accelerator.project_configuration
        self._models = nn.ModuleList(accelerator._models)
        self._optimizers = [each.optimizer for each in accelerator._optimizers]
        self._checker = checker_of(self._models.parameters())

    def save(self, given: Any) -> Path:
        project, checker = self._project, self._checker
        if project.automatic_checkpoint_naming:
            given = self._home() / f"checkpoint_{project.iteration}"
        elif given is None:
            raise Error("save_state needs a folder, unless checkpoints are named automatically")
        folder = Path(given).expanduser()
        checker.on_first("the start of save_state", lambda: self._begin(folder))
        save_states(self._models, self._optimizers, folder / _DRAFT / _SHARDS, self._rest.step)
        with checker.telling_of_failure():
            self._rest.save_state(folder / _DRAFT)
            self._call_save_hooks(folder)
        checker.announce(CollectiveFingerprint("the end of save_state's draft"))
        checker.on_first("the end of save_state", lambda: self._publish(folder))
        project.iteration += 1
        return folder

    def _begin(self, folder: Path) -> None:
        if self._project.automatic_checkpoint_naming and folder in self._numbered().values():
            raise Error(f"{folder}: error: it exists: set project_configuration.iteration")
        shutil.rmtree(folder / _DRAFT, ignore_errors=True)

    def _call_save_hooks(self, folder: Path) -> None:
        """One that takes weights off the list saves them itself."""
        for hook in self._accelerator._save_model_state_pre_hook.values():
            weights = [model.state_dict() for model in self._models]
            before = [dict(each) for each in weights]  # which keeps the ids in use
            hook(list(self._models), weights, str(folder))
            if not all(_ids(each) in map(_ids, before) for each in weights):
                raise Error(
                    "a hook of save_state has changed the weights to save, which "
                    "regraft.Accelerator saves as they are: let the hook write its own file"
                )

    def _publish(self, folder: Path) -> None:
        (folder / _DRAFT / _SUMS).write_text(json.dumps(dict(_checksums(folder / _DRAFT))))
        replace_folder(folder / _STATE, folder / _DRAFT)
        if self._project.automatic_checkpoint_naming and self._project.total_limit is not None:
            others = [other for other in self._numbered().values() if other != folder]
            for old in others[: max(len(others) + 1 - self._project.total_limit, 0)]:
                shutil.rmtree(old)

    def load(self, given: Any) -> int:
        """Gives the place in the accumulation."""
        checker, left = self._checker, list(self._models)
        folder, following = checker.on_first("the start of load_state", lambda: self._find(given))
        with checker.telling_of_failure():
            for hook in self._accelerator._load_model_state_pre_hook.values():
                hook(left, str(folder))  # which takes off those that it loads itself
        skipped = tuple(f"{i}." for i, model in enumerate(self._models) if model not in left)
        step = load_states(self._models, self._optimizers, folder / _STATE / _SHARDS, skipped)
        with checker.telling_of_failure():
            self._rest.load_state(str(folder / _STATE))
        checker.announce(CollectiveFingerprint("the end of load_state"))
        self._project.iteration = max(self._project.iteration, following)
        return int(step)

    def _find(self, given: Any) -> tuple[Path, int]:
        """Also gives the number of the next checkpoint."""
        is_automatic = self._project.automatic_checkpoint_naming
        if given is None and not is_automatic:
            raise Error("load_state needs a folder, unless checkpoints are named automatically")
        numbered = self._numbered() if is_automatic else {}
        folder = Path(given or [self._home(), *numbered.values()][-1]).expanduser()
        if not folder.is_dir():
            raise Error(f"{folder}: error: there is no such folder, and so no state")
        restore_folders(folder)
        try:
            saved = json.loads((folder / _STATE / _SUMS).read_bytes())
        except (OSError, ValueError) as error:
            raise Error(
                f"{folder}: error: there is no state that regraft.Accelerator saved: start from "
                "weights alone with regraft.load"
            ) from error
        if damaged := dict(saved.items() - set(_checksums(folder / _STATE))):
            raise Error(f"{folder / _STATE / min(damaged)}: error: it is missing or damaged")
        return folder, max(numbered, default=-1) + 1

    def _home(self) -> Path:
        return Path(self._project.project_dir or "", "checkpoints")

    def _numbered(self) -> dict[int, Path]:
        """The whole checkpoints that were named automatically, the oldest first."""
        folders = (state.parent for state in self._home().glob(f"checkpoint_*/{_STATE}"))
        named = ((re.fullmatch(r"checkpoint_(\d+)", each.name), each) for each in folders)
        return dict(sorted((int(name[1]), folder) for name, folder in named if name))


def _ids(state: dict[str, Any]) -> dict[str, int]:
    return {name: id(value) for name, value in state.items()}


def _checksums(folder: Path) -> Iterator[tuple[str, int]]:
    """Of accelerate's files, which it reads only after the weights have changed."""
    return (
        (file.name, zlib.crc32(file.read_bytes())) for file in folder.iterdir() if file.is_file()
    )
