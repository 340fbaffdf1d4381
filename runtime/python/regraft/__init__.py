"""Shards and rewrites PyTorch models with rules that are read at run time."""

import pkgutil
from typing import TYPE_CHECKING

from regraft._support import installation
from regraft._support.errors import Diagnostic, Error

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
    from regraft._checkpoint.export import export
    from regraft._checkpoint.load import load
    from regraft._checkpoint.resume import load_checkpoint, save_checkpoint
    from regraft._config.builder import Builder
    from regraft._config.rule_set import Firing, Graph, Rewritten, RuleSet
    from regraft._draft.api import draft
    from regraft._engine import VERSION as __version__  # noqa: F401
    from regraft._integrations.accelerator import Accelerator
    from regraft._integrations.deepspeed import from_deepspeed_config
    from regraft._integrations.fx_pass import FxPass
    from regraft._integrations.trainer import Trainer
    from regraft._reporting.report import Report

__all__ = [
    "Accelerator",
    "Builder",
    "Diagnostic",
    "Error",
    "Firing",
    "FxPass",
    "Graph",
    "Report",
    "Rewritten",
    "RuleSet",
    "Trainer",
    "attach",
    "backend",
    "capture",
    "compile",
    "draft",
    "export",
    "from_deepspeed_config",
    "is_compiled",
    "load",
    "load_checkpoint",
    "no_sync",
    "profile",
    "report",
    "save_checkpoint",
]

_WITHOUT_TORCH = {
    **{name: f"_config.rule_set:{name}" for name in ("Firing", "Graph", "Rewritten", "RuleSet")},
    "Builder": "_config.builder:Builder",
    "__version__": "_engine:VERSION",
}
_WITH_TORCH = {
    **{name: f"_api:{name}" for name in __all__},
    "Accelerator": "_integrations.accelerator:Accelerator",
    "FxPass": "_integrations.fx_pass:FxPass",
    "Trainer": "_integrations.trainer:Trainer",
    "draft": "_draft.api:draft",
    "export": "_checkpoint.export:export",
    "from_deepspeed_config": "_integrations.deepspeed:from_deepspeed_config",
    "load": "_checkpoint.load:load",
    "load_checkpoint": "_checkpoint.resume:load_checkpoint",
    "save_checkpoint": "_checkpoint.resume:save_checkpoint",
    "_named_backend": "_api:named_backend",
}


def _find(name: str) -> object:
    """PyTorch takes seconds to load, and the engine does not need it."""
    home = _WITHOUT_TORCH.get(name) or _WITH_TORCH.get(name)
    if home is None:
        raise AttributeError(f"module 'regraft' has no attribute '{name}'")
    if name not in _WITHOUT_TORCH and (mismatch := installation.torch_mismatch()):
        raise ImportError(mismatch)
    globals()[name] = found = pkgutil.resolve_name(f"regraft.{home}")
    return found


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _find


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
