"""Loads the code that a command line names, which may print or raise anything."""

import contextlib
import importlib
import importlib.util
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from regraft._support.errors import Error


@contextlib.contextmanager
def running_user_code(source: str) -> Iterator[None]:
    """Keeps its prints out of the command's output, and blames its exceptions on it."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"{source}: error: {type(error).__name__}: {error}") from error


def definitions_in(place: str) -> dict[str, Any]:
    """Runs a Python file, or imports a module."""
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise Error(f"{place}: error: there is no such file")
    sys.path.insert(0, str(Path(place).parent) if is_file else "")
    return runpy.run_path(place) if is_file else vars(importlib.import_module(place))


def import_operators(source: str) -> None:
    """Takes a module's name, a Python file or a shared library."""
    path = Path(source)
    is_file = path.suffix in (".py", ".so")
    if is_file and not path.is_file():
        raise Error(f"{source}: error: there is no such file")
    sys.path.insert(0, str(path.parent.resolve()) if is_file else "")
    with running_user_code(source):
        if not is_file:
            importlib.import_module(source)
        elif path.suffix == ".so":
            torch.ops.load_library(source)
        else:
            _import_file(path.resolve())


def _import_file(path: Path) -> None:
    """Under the file's own name where that is free, so that a second import is no import."""
    taken = sys.modules.get(path.stem)
    if taken and Path(getattr(taken, "__file__", None) or "").resolve() == path:
        return
    name = f"regraft_import_{path.stem}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
