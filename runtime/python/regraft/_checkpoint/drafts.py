"""Changes a folder of weights so that a process which is killed leaves the earlier ones whole.

All is first written to a draft. Its files then enter the folder so that one rename changes the
weights, or the draft takes the place of the whole folder.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import safetensors

from regraft._support.errors import Error

# The group is what transformers calls a variant, as in model.fp16.safetensors.
_ENTRY = re.compile(r"model(?:(\.[^.]+)?\.safetensors|\.safetensors\.index(\.[^.]+)?\.json)")
_PART = re.compile(r"model(\.[^.]+?)?(?:-[0-9a-f]{8})?(-\d{5}(?:-of-\d{5})?\.safetensors)")
_SET_ASIDE = ".regraft-earlier-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"{folder}: error: cannot write the weights: {error}") from error


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty folder of the same name, on the same file system."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".regraft-", dir=folder)
    with scratch:
        (path := Path(scratch.name, folder.resolve().name)).mkdir(exist_ok=True)
        yield path


@contextlib.contextmanager
def draft_of(folder: Path) -> Iterator[Path]:
    """What is written there enters the folder if the block succeeds. Its other files stay."""
    with scratch_in(folder) as draft:
        yield draft
        with writing(folder), _locked(folder):
            _sync_all(draft)
            _merge(draft, folder)


def is_weights(name: str) -> bool:
    return bool(_ENTRY.fullmatch(name) or _PART.fullmatch(name))


def _merge(draft: Path, folder: Path) -> None:
    """Loaders take the single file if there is one, and else the index. So the folder changes from
    the old weights to the new in one rename or one removal."""
    folder.mkdir(exist_ok=True)
    for index in draft.glob("model.safetensors.index*.json"):
        _avoid_earlier_parts(index, folder)
    names = sorted(
        os.listdir(draft),
        key=lambda name: (
            not _PART.fullmatch(name),
            name.endswith(".safetensors"),
            is_weights(name),
        ),
    )
    for name in names:
        if (draft / name).is_dir():
            _merge(draft / name, folder / name)
        else:
            (draft / name).replace(folder / name)
    sync(folder)
    variants = {_variant(name) for name in names if is_weights(name)}
    earlier = (name for name in os.listdir(folder) if is_weights(name) and name not in names)
    for name in sorted(earlier, key=lambda name: bool(_PART.fullmatch(name))):
        if _variant(name) in variants:
            (folder / name).unlink()


def _variant(name: str) -> str:
    if entry := _ENTRY.fullmatch(name):
        return entry.expand(r"\1\2")
    return _PART.sub(r"\1", name)


def _avoid_earlier_parts(index: Path, folder: Path) -> None:
    """Renames the draft's parts if one would replace a file of the earlier weights."""
    content = json.loads(index.read_text())
    parts = set(content["weight_map"].values())
    if any((folder / part).exists() for part in parts):
        template = rf"model\1-{secrets.token_hex(4)}\2"
        renamed = {part: _PART.sub(template, part) for part in parts}
        for part, name in renamed.items():
            index.with_name(part).rename(index.with_name(name))
        content["weight_map"] = {key: renamed[part] for key, part in content["weight_map"].items()}
        index.write_text(json.dumps(content, indent=2))
        sync(index)


def replace_folder(folder: Path, draft: Path) -> None:
    """Where the file system cannot exchange two folders, as NFS cannot, the earlier one is set
    aside for a moment. `restore_folders` undoes that after a process was killed in it."""
    aside = folder.with_name(_SET_ASIDE + folder.name)
    with writing(folder):
        _sync_all(draft)
        if not folder.exists():
            draft.rename(folder)
        elif not _exchange(draft, folder):
            shutil.rmtree(aside, ignore_errors=True)
            folder.rename(aside)
            draft.rename(folder)
        sync(folder.parent)
        if aside.exists():
            aside.rename(draft)  # so that nothing half removed is ever restored
        shutil.rmtree(draft, ignore_errors=True)


def restore_folders(parent: Path) -> None:
    for aside in parent.glob(f"{_SET_ASIDE}*"):
        if not (folder := aside.with_name(aside.name.removeprefix(_SET_ASIDE))).exists():
            with writing(folder):
                aside.rename(folder)


def _exchange(one: Path, other: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    places = _AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other)
    return rename is not None and rename(*places, _RENAME_EXCHANGE) == 0


def sync(path: Path) -> None:
    """Some file systems cannot do so for a folder."""
    with _opened(path) as descriptor, contextlib.suppress(*[OSError] * path.is_dir()):
        os.fsync(descriptor)


def _sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Processes that save at once would remove each other's parts."""
    with _opened(folder) as descriptor:
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
