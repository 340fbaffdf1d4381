"""The package's exceptions."""


class Error(Exception):
    """A fault in a rule file, a graph, an option or the way regraft is used."""

    __module__ = "regraft"


class NoKernel(Error):
    """A graph has an operator that cannot be run here."""


class Unsupported(Exception):
    """A graph holds something that regraft cannot express, so it runs uncompiled."""


def first_line(error: Exception | str) -> str:
    """PyTorch's messages go on for pages."""
    return str(error).partition("\n")[0]
