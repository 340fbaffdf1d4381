"""Reads what a Hugging Face folder holds, without the tensors' values."""

import contextlib
import dataclasses
import fnmatch
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors

from regraft._model.state import ADAPTER_WEIGHTS, INDEX, WEIGHTS
from regraft._support.errors import Error
from regraft._support.files import read_input

Stored = dict[str, Any]
"""By its name in the folder, something that a tensor's rows can be read from."""


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path
    ignored: Sequence[str]
    files: contextlib.ExitStack
    """Holds them open."""

    def error(self, message: str) -> Error:
        return Error(f"{self.path}: error: {message}")

    def has_weights(self) -> bool:
        return (self.path / WEIGHTS).exists() or (self.path / INDEX).exists()

    def weights(self) -> Stored:
        if (self.path / WEIGHTS).exists():
            return self._wanted(self._open(WEIGHTS))
        if not self.has_weights():
            raise self.error(f"this is no folder with {WEIGHTS} or {INDEX}")
        places = self.settings(INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(n, str) for n in places.values()):
            raise Error(f"{self.path / INDEX}: error: this is no index of weights")
        parts = {name: self._open(name) for name in sorted(set(places.values()))}
        stored = {key: source for part in parts.values() for key, source in part.items()}
        for key, name in places.items():
            if key not in parts[name]:
                raise self.error(f"the index puts {key} in {name}, which does not have it")
            stored[key] = parts[name][key]
        return self._wanted(stored)

    def adapter(self) -> Stored:
        """Empty if there is none."""
        exists = (self.path / ADAPTER_WEIGHTS).exists()
        return self._wanted(self._open(ADAPTER_WEIGHTS)) if exists else {}

    def settings(self, name: str) -> dict[str, Any]:
        """Those of a JSON file, which need not exist."""
        if not (file := self.path / name).exists():
            return {}
        try:
            return {**json.loads(read_input(str(file))[1])}
        except (ValueError, TypeError, RecursionError) as error:
            raise Error(f"{file}: error: this is no JSON object: {error}") from error

    def _open(self, name: str) -> Stored:
        try:
            file = self.files.enter_context(safetensors.safe_open(self.path / name, "pt"))
        except (OSError, safetensors.SafetensorError) as error:
            raise Error(f"{self.path / name}: error: cannot read the weights: {error}") from error
        return {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (no dict)

    def _wanted(self, stored: Stored) -> Stored:
        return {
            key: source
            for key, source in stored.items()
            if not any(fnmatch.fnmatchcase(key, pattern) for pattern in self.ignored)
        }
