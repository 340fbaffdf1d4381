"""Notices that this rank waits for one that is in a collective of the user's, such as a barrier.

That is what comes of saving or calling a sharded model under `if rank == 0`. A rank that has stood
still for a while says in the store how far it has come, so a running job sends nothing.
"""

import contextlib
import datetime
import json
import logging
import threading
import weakref
from typing import Any

import torch.distributed as dist

from regraft._compat import private

PATIENCE = 20.0
"""In seconds."""
_TICKS = 10


class DeadlockWatch:
    def __init__(self, group: dist.ProcessGroup) -> None:
        """The announcements travel in `group`, which is a Gloo group of regraft's own."""
        self._store = dist.PrefixStore("regraft progress", group.get_group_store())  # type: ignore[attr-defined]
        self._rank, self._size = group.rank(), group.size()
        self._announcements, self._subject = 0, ""
        self._work: Any = None
        self._finding: tuple[int, str] | None = None
        stopped = threading.Event()
        thread = threading.Thread(target=_watch, args=(weakref.ref(self), stopped), daemon=True)
        thread.start()
        weakref.finalize(self, stopped.set)

    def note(self, work: Any, subject: str) -> None:
        """Of each announcement."""
        self._work, self._subject = work, subject
        self._announcements += 1

    def wait(self, work: Any) -> str | None:
        """Gives the reason if the announcement will not be answered."""
        while True:
            try:
                work.wait(datetime.timedelta(seconds=PATIENCE / _TICKS))
                return None
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return None
            if (finding := self._finding) and finding[0] == self._announcements:
                self._finding = None
                return finding[1]

    def progress(self) -> tuple[int, int]:
        return self._announcements, private.collectives_started()

    def stand_still(self, ticks: int, progress: tuple[int, int]) -> None:
        if ticks == _TICKS // 2:
            self._store.set(str(self._rank), json.dumps(progress))
        if ticks % _TICKS or self._work is None or self._work.is_completed():
            return
        for key in filter(lambda key: self._store.check([key]), map(str, range(self._size))):
            announcements, collectives = json.loads(self._store.get(key))
            if announcements < progress[0] and collectives > progress[1]:
                reason = (
                    f"rank {self._rank} has come to {self._subject}, but rank {key} waits in a "
                    "collective of your own, such as a barrier: all ranks must call, read, write "
                    "or save a sharded model if one does"
                )
                # A rank that has already started a graph's collectives cannot leave them.
                logging.getLogger("regraft").error("deadlock: %s", reason)
                self._finding = progress[0], reason
                return


def _watch(reference: weakref.ref[DeadlockWatch], stopped: threading.Event) -> None:
    before, ticks = None, 0
    while not stopped.wait(PATIENCE / _TICKS) and (watch := reference()) is not None:
        with contextlib.suppress(RuntimeError, ValueError):  # the job may be ending
            now = watch.progress()
            before, ticks = now, (ticks + 1) * (now == before)
            if ticks:
                watch.stand_still(ticks, now)
        del watch
