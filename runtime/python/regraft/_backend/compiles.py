"""Keeps account of a model's compiles: the time and the cause of each, and its progress."""

import contextlib
import time
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator

from regraft._backend.uncompiled import at_code, at_compiled_code
from regraft._reporting.figures import Compile
from regraft._support.log import log
from regraft._support.progress import slow_work
from regraft._tracing.dynamo import RECOMPILE_LIMIT


class Compiles:
    def __init__(self, is_mine: Callable[[], bool], note: Callable[[str], None]) -> None:
        """`is_mine` says whether this rank is the one to show progress. `note` is told of what
        stays uncompiled."""
        self.done: list[Compile] = []
        self._is_mine, self._note = is_mine, note
        self._cause = ""
        self._made: list[Compile] | None = None
        self._calls: dict[types.CodeType, dict[int, None]] = defaultdict(dict)
        """For each function, the calls of the model that have compiled it."""
        self.call_count = 0

    @contextlib.contextmanager
    def frame(self) -> Iterator[None]:
        """Around all that Dynamo does with one function, which may give no graph."""
        if self._made is not None:
            yield
            return
        start, self._made, self._cause = time.perf_counter(), [], "its first call"
        try:
            with slow_work.doing("compiling: reading the model's code", self._is_mine):
                yield
            for made in self._made[-1:]:  # those before it were attempts
                made.seconds = time.perf_counter() - start
                self.done.append(made)
                log.info("%s", made)
        finally:
            self._made = None

    def note_cause(self, change: str) -> None:
        """Why no graph that the function has fits this call."""
        self._cause = f"the failed guard {change}"
        slow_work.status = f"compiling again, for {self._cause}"

    def refuses(self, code: types.CodeType) -> bool:
        """Whether the function is to be compiled no more. One call may compile it for many
        modules, so the limit is on the calls."""
        self._calls[code][self.call_count] = None
        if is_spent := len(self._calls[code]) > RECOMPILE_LIMIT:
            reason = f"it has reached the limit of {RECOMPILE_LIMIT} compiles, for {self._cause}"
            self._note(note := at_code(code, reason))
            warnings.warn(
                f"regraft compiles a function no more: {note}\nCalls that fit none of its graphs "
                "run uncompiled. Pass what changes as a tensor, or pad to a few sizes.",
                stacklevel=1,
            )
        return is_spent

    @contextlib.contextmanager
    def graph(self, place: str = "") -> Iterator[Compile]:
        with self.frame():
            assert self._made is not None
            made = Compile(place or at_compiled_code("").removesuffix(": "), self._cause)
            slow_work.status = f"compiling {made.place}"
            yield made
            self._made.append(made)

    def note_stage(self, stage: str) -> None:
        slow_work.status = f"compiling for {self._cause}: {stage}"

    def planning(self) -> contextlib.AbstractContextManager[None]:
        return slow_work.doing("applying the rules", self._is_mine)
