"""What an installed package holds beside Python: the command, and a runtime for one PyTorch."""

import importlib.util
import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
_REBUILD = "install it again from its source, with --force-reinstall --no-deps --no-cache-dir"


def run_command() -> None:
    """The native command hands some subcommands back to Python, which must be this one."""
    os.environ.setdefault("REGRAFT_PYTHON", sys.executable)
    os.execv(PACKAGE / "bin/regraft", ["regraft", *sys.argv[1:]])


def torch_mismatch() -> str:
    """Why the runtime cannot be loaded, or nothing. LibTorch has no stable binary interface, so
    another build would end in an undefined symbol or a crash."""
    record = PACKAGE / "built_against.txt"
    if not record.exists():
        return f"this regraft was built without its runtime: install PyTorch, and then {_REBUILD}"
    wanted = _described(*record.read_text().split())
    if importlib.util.find_spec("torch") is None:
        return f"this part of regraft needs {wanted}, and {sys.executable} has no PyTorch"
    import torch

    found = _described(torch.__version__, torch.version.cuda)
    if found == wanted:
        return ""
    return f"regraft was built against {wanted}, but this is {found}: {_REBUILD}"


def _described(version: str, cuda: str | None = None) -> str:
    return f"PyTorch {version} for {f'CUDA {cuda}' if cuda else 'CPUs'}"
