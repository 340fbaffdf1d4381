"""Nested state in the format of `torch.distributed.checkpoint`. Each rank has its own parts.

A save writes a new subfolder. The folder's `.metadata` then comes to name the files there in one
rename, so PyTorch reads either the earlier state or the new one.
"""

import contextlib
import os
import pickle
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.device_mesh import DeviceMesh

from regraft._checkpoint.drafts import sync
from regraft._support.errors import Error, first_line
from regraft._support.files import write_atomically

Route = tuple[Any, ...]
"""The keys and indices that lead to a value."""

_METADATA = ".metadata"
_DATA = re.compile(r"shards-[0-9a-f]{8}|__\d+_\d+\.distcp")


def write_shards(state: dict[str, Any], folder: Path, mesh: DeviceMesh | None) -> None:
    """Of a value that several ranks have, it is the first one's."""
    group, names = _group(mesh), [f"shards-{secrets.token_hex(4)}"]
    if dist.is_initialized():
        dist.broadcast_object_list(names, group=group, group_src=0)
    planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    with _failing_as(f"{folder}: error: cannot write the checkpoint"):
        save(state, storage_writer=_Writer(folder / names[0]), planner=planner, process_group=group)


def _group(mesh: DeviceMesh | None) -> Any:
    if mesh is None or mesh.size() == dist.get_world_size():
        return None
    if whole := [group for group in mesh.get_all_groups() if group.size() == mesh.size()]:
        return whole[0]
    return dist.new_group(mesh.mesh.flatten().tolist(), use_local_synchronization=True)


class _Writer(FileSystemWriter):
    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Only the first rank comes here, when all have written."""
        super().finish(metadata, results)
        draft = Path(self.path)
        metadata = FileSystemReader(draft).read_metadata()  # PyTorch 2.11 completes only a copy
        places = metadata.storage_data.values()
        if unseen := {place.relative_path for place in places} - set(os.listdir(draft)):
            raise Error(f"the first rank cannot see {min(unseen)}: give all ranks the same folder")
        for place in places:
            place.relative_path = f"{draft.name}/{place.relative_path}"
        (draft / _METADATA).unlink()
        sync(draft)
        write_atomically(draft.with_name(_METADATA), pickle.dumps(metadata))
        sync(draft.parent)
        for earlier in draft.parent.iterdir():
            if _DATA.fullmatch(earlier.name) and earlier != draft:
                shutil.rmtree(earlier, ignore_errors=True) if earlier.is_dir() else earlier.unlink()


class Shards:
    """What was saved in a folder. Reading it involves no other rank."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / _METADATA).is_file():
            raise self.error("there is no whole checkpoint")
        with _failing_as(f"{folder}: error: cannot read the checkpoint"):
            metadata = FileSystemReader(folder).read_metadata()
            self._keys = {tuple(route): key for key, route in metadata.planner_data.items()}
            for place in metadata.storage_data.values():
                if (folder / place.relative_path).stat().st_size < place.offset + place.length:
                    raise Error(f"{place.relative_path} is cut short")
        self.contents: dict[Route, torch.Tensor | None] = {}
        """A tensor on the meta device for each one that is saved, and None for other values."""
        for route, key in self._keys.items():
            entry = metadata.state_dict_metadata[key]
            self.contents[route] = (
                torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
                if isinstance(entry, TensorStorageMetadata)
                else None
            )

    def error(self, message: str) -> Error:
        return Error(f"{self.folder}: error: {message}")

    def below(self, start: Route) -> dict[Route, torch.Tensor | None]:
        """The contents whose routes begin so, by the rest of them."""
        n = len(start)
        return {route[n:]: like for route, like in self.contents.items() if route[:n] == start}

    def read(
        self,
        start: Route,
        place: Callable[[Route, torch.Tensor], torch.Tensor | None] = lambda route, like: None,
    ) -> dict[Any, Any]:
        """What lies below `start`. `place` may give the tensor that a saved one is read into."""
        values: dict[str, Any] = {}
        contents = self.below(start)
        for route, like in contents.items():
            target = None if like is None else place(route, like)
            if like is not None and target is None:
                target = torch.empty_like(like, device="cpu")
            values[self._keys[start + route]] = target
        with _failing_as(f"{self.folder}: error: cannot read the checkpoint"):
            load(values, storage_reader=FileSystemReader(self.folder), no_dist=True)
        tree: dict[Any, Any] = {}
        for route in contents:
            node = tree
            for step in route[:-1]:
                node = node.setdefault(step, {})
            node[route[-1]] = values[self._keys[start + route]]
        return {key: _with_lists(value) for key, value in tree.items()}


def _with_lists(node: Any) -> Any:
    """In a route, only an index is a number."""
    if not isinstance(node, dict):
        return node
    if all(isinstance(step, int) for step in node):
        return [_with_lists(node.get(index, {})) for index in range(max(node) + 1)]
    return {step: _with_lists(value) for step, value in node.items()}


@contextlib.contextmanager
def _failing_as(message: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:  # which is no Exception
        cause, _ = error.failures[min(error.failures)]
        if not isinstance(cause, Exception):
            raise cause from None
        raise Error(f"{message}: {first_line(cause)}") from error
    except (Error, OSError, EOFError, pickle.UnpicklingError) as error:
        raise Error(f"{message}: {first_line(error)}") from error
