"""The package's exceptions."""

from typing import Literal, NamedTuple


class Diagnostic(NamedTuple):
    """One message about the input. Lines and columns count from 1, and are 0 without a place."""

    severity: Literal["error", "warning", "note"]
    message: str
    hint: str
    file: str
    line: int
    column: int
    text: str
    """As the command prints it."""


class Error(Exception):
    """A fault in a rule file, a graph, an option or the way regraft is used."""

    __module__ = "regraft"
    diagnostics: tuple[Diagnostic, ...] = ()
    """The engine's findings, if the fault is one that it found."""


class NoKernel(Error):
    """A graph has an operator that cannot be run here."""


class Unsupported(Exception):
    """A graph holds something that regraft cannot express, so it runs uncompiled."""


def first_line(error: BaseException | str) -> str:
    """PyTorch's messages go on for pages."""
    return str(error).partition("\n")[0]
