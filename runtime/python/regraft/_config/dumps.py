"""Writes each graph before and after the rules of its stage, for a person to look at."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from regraft._engine import Module
from regraft._support.errors import Error
from regraft._support.files import write_atomically

Folder = str | os.PathLike[str]


class Dumps:
    def __init__(self, folder: Folder | None) -> None:
        self._count = 0
        self._folder = None if folder is None else Path(folder).absolute()
        if self._folder is None:
            return
        if dist.is_initialized() and dist.get_world_size() > 1:
            self._folder /= f"rank{dist.get_rank()}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot make the folder {self._folder}: {error.strerror}") from error

    def is_active(self) -> bool:
        return self._folder is not None

    @contextlib.contextmanager
    def around(self, stage: str, module: Module) -> Iterator[None]:
        """The first file is written at once, as it is most wanted when rewriting fails."""
        if self._folder is None:
            yield
            return
        before, after = (
            self._folder / f"{self._count:03}-{stage}.{when}.graph" for when in ("before", "after")
        )
        self._count += 1
        write_atomically(before, module.text().encode())
        after.unlink(missing_ok=True)  # an earlier run's would pass for this one's
        yield
        write_atomically(after, module.text().encode())
