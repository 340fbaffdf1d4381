"""A folder of entries that any number of processes share, and that stays within a size.

An entry appears whole or not at all, as it is renamed into place. One that cannot be read is
missing, and one that cannot be written is left out: a job never fails for its cache.
"""

import contextlib
import gzip
import os
import re
import time
import uuid
import zlib
from pathlib import Path

from regraft._support.errors import Error
from regraft._support.log import log

_DEFAULT_MIB = 1024
_ABANDONED_AFTER = 3600
"""The seconds after which a draft is taken for that of a process that was killed."""
_ENTRY, _DRAFT = re.compile(r"[0-9a-f]{64}\.gz"), re.compile(r"[0-9a-f]{32}\.draft")


class Store:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit

    @classmethod
    def from_environment(cls, name: str) -> "Store | None":
        """None if it is switched off."""
        size = os.environ.get("REGRAFT_CACHE_MIB") or str(_DEFAULT_MIB)
        if not size.isdecimal():
            raise Error(f"REGRAFT_CACHE_MIB must be a whole number of MiB, not {size!r}")
        root = os.path.expanduser(os.environ.get("REGRAFT_CACHE") or "~/.cache/regraft")
        return cls(Path(root, name), int(size) << 20) if int(size) else None

    def read(self, key: str) -> bytes | None:
        """The key is 64 hexadecimal digits."""
        path = self._folder / f"{key}.gz"
        try:
            stored = gzip.decompress(path.read_bytes())  # which checks its length and its CRC
        except (OSError, EOFError, zlib.error):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return stored[len(key) :] if stored.startswith(key.encode()) else None

    def write(self, key: str, content: bytes) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.draft"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(gzip.compress(key.encode() + content, compresslevel=1))
            draft.replace(self._folder / f"{key}.gz")
            self._trim()
        except OSError as error:
            log.warning("cannot keep a traced graph in %s: %s", self._folder, error.strerror)
            with contextlib.suppress(OSError):
                draft.unlink()

    def _trim(self) -> None:
        """Those that were read or written longest ago go first. Other files are not ours."""
        entries = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process may trim too
                status = path.stat()
                if _ENTRY.fullmatch(path.name):
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif (
                    _DRAFT.fullmatch(path.name) and time.time() - status.st_mtime > _ABANDONED_AFTER
                ):
                    path.unlink()
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            if (total := total + size) > self._limit:
                path.unlink(missing_ok=True)
