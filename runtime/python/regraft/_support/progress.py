"""One line of progress on standard error, if that is a terminal."""

import contextlib
import os
import sys
from collections.abc import Iterator

_ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def progress(status: str) -> Iterator[None]:
    _write(f"{_ERASE_LINE}{status}…")
    try:
        yield
    finally:
        _write(_ERASE_LINE)


def _write(text: str) -> None:
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        print(text, end="", file=sys.stderr, flush=True)
