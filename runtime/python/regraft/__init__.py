"""Shards and rewrites PyTorch models with rules that are read at run time. See docs/training.md."""

import importlib
from typing import TYPE_CHECKING

from regraft._errors import Error

if TYPE_CHECKING:
    from regraft._api import backend, capture, compile, is_compiled, no_sync, profile, report
    from regraft._compiler import Report

__all__ = [
    "Error",
    "Report",
    "backend",
    "capture",
    "compile",
    "is_compiled",
    "no_sync",
    "profile",
    "report",
]


def __getattr__(name: str) -> object:
    """PyTorch takes seconds to load, which `regraft verify --help` should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'regraft' has no attribute '{name}'")
    return getattr(importlib.import_module("regraft._api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
