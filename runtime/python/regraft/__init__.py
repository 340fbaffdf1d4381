"""Shards and rewrites PyTorch models with rules that are read at run time."""

import pkgutil
from typing import TYPE_CHECKING

from regraft import _installation
from regraft._errors import Diagnostic, Error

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
    from regraft._checkpoints import load_checkpoint, save_checkpoint
    from regraft._compiler import Report
    from regraft._deepspeed import from_deepspeed_config
    from regraft._engine import VERSION as __version__  # noqa: F401
    from regraft._export import export
    from regraft._fx_pass import FxPass
    from regraft._load import load
    from regraft._rule_set import Firing, Graph, Rewritten, RuleSet
    from regraft._trainer import Trainer

__all__ = [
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
    **{name: f"_rule_set:{name}" for name in ("Firing", "Graph", "Rewritten", "RuleSet")},
    "__version__": "_engine:VERSION",
}
_WITH_TORCH = {
    **{name: f"_api:{name}" for name in __all__},
    "FxPass": "_fx_pass:FxPass",
    "Trainer": "_trainer:Trainer",
    "export": "_export:export",
    "from_deepspeed_config": "_deepspeed:from_deepspeed_config",
    "load": "_load:load",
    "load_checkpoint": "_checkpoints:load_checkpoint",
    "save_checkpoint": "_checkpoints:save_checkpoint",
    "_named_backend": "_api:named_backend",
}


def _find(name: str) -> object:
    """PyTorch takes seconds to load, and the engine does not need it."""
    home = _WITHOUT_TORCH.get(name) or _WITH_TORCH.get(name)
    if home is None:
        raise AttributeError(f"module 'regraft' has no attribute '{name}'")
    if name not in _WITHOUT_TORCH and (mismatch := _installation.torch_mismatch()):
        raise ImportError(mismatch)
    globals()[name] = found = pkgutil.resolve_name(f"regraft.{home}")
    return found


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _find


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
