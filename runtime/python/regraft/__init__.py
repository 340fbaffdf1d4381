"""Shards and rewrites PyTorch models with rules that are read at run time. See docs/training.md."""

import importlib
from typing import TYPE_CHECKING

from regraft._errors import Error

if TYPE_CHECKING:
    from regraft._api import (
        attach,
        backend,
        capture,
        compile,
        is_compiled,
        no_sync,
        profile,
        report,
    )
    from regraft._compiler import Report
    from regraft._deepspeed import from_deepspeed_config
    from regraft._export import export
    from regraft._load import load
    from regraft._trainer import Trainer

__all__ = [
    "Error",
    "Report",
    "Trainer",
    "attach",
    "backend",
    "capture",
    "compile",
    "export",
    "from_deepspeed_config",
    "is_compiled",
    "load",
    "no_sync",
    "profile",
    "report",
]

_HOMES = {
    "Trainer": "_trainer",
    "export": "_export",
    "from_deepspeed_config": "_deepspeed",
    "load": "_load",
}


def __getattr__(name: str) -> object:
    """PyTorch takes seconds to load, which `regraft verify --help` should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'regraft' has no attribute '{name}'")
    return getattr(importlib.import_module(f"regraft.{_HOMES.get(name, '_api')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
