"""Progress on standard error."""

import contextlib
import logging
import math
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

from regraft._support.log import log

_ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def progress(status: str) -> Iterator[None]:
    """One line, on a terminal only."""
    _write(f"{_ERASE_LINE}{status}…")
    try:
        yield
    finally:
        _write(_ERASE_LINE)


def _is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def _write(text: str) -> None:
    if _is_terminal():
        print(text, end="", file=sys.stderr, flush=True)


class SlowWork:
    """Tells what is going on, once it has lasted for a while. Pieces of work that follow each other
    closely count as one."""

    PATIENCE, PAUSE, INTERVAL = 2.0, 1.0, 10.0
    """Seconds: until the first line, between two pieces, and between lines that are not erased."""

    def __init__(self) -> None:
        self.status = ""
        self._start = self._end = self._told = -math.inf
        self._is_busy = False

    @contextlib.contextmanager
    def doing(self, status: str, is_mine: Callable[[], bool]) -> Iterator[None]:
        """`is_mine` is asked once, and says whether this process is the one that tells."""
        if self._is_busy or not log.isEnabledFor(logging.WARNING):
            yield
            return
        if time.monotonic() - self._end > self.PAUSE:
            self._start, self._told = time.monotonic(), -math.inf
        self.status, self._is_busy, done = status, True, threading.Event()
        teller = threading.Thread(target=self._tell, args=(done, is_mine), daemon=True)
        teller.start()
        try:
            yield
        finally:
            done.set()
            teller.join()
            self._end, self._is_busy = time.monotonic(), False

    def _tell(self, done: threading.Event, is_mine: Callable[[], bool]) -> None:
        if done.wait(self._start + self.PATIENCE - time.monotonic()) or not is_mine():
            return None
        while True:
            line = f"regraft [{time.monotonic() - self._start:.0f} s] {self.status}"
            if _is_terminal():
                _write(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1])
            elif time.monotonic() - self._told > self.INTERVAL:
                self._told = time.monotonic()
                print(line, file=sys.stderr, flush=True)
            if done.wait(0.5):
                return _write(_ERASE_LINE)


slow_work = SlowWork()
