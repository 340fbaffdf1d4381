"""Keeps what the executor has measured in a model's latest training steps."""

import contextlib
import statistics
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from regraft._compat import private
from regraft._distributed.placement import local_part
from regraft._planning.plan import Plan, Sizes
from regraft._runtime import RunLog

_MOST_CALLS = 8
"""Of the model, before one backward pass."""
_TIMED_STEPS = 5


class Run(NamedTuple):
    plan: Plan
    sizes: Sizes
    backward: bool


@dataclass
class LoggedStep:
    held_bytes: int = 0
    """Of the gradients that it found."""
    runs: list[Run] = field(default_factory=list)
    log: RunLog = field(default_factory=RunLog)
    start: float = field(default_factory=time.perf_counter)
    seconds: float = 0.0
    """Inside its graphs."""
    calls: int = 0
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held while the executor writes the log."""

    def has_backward(self) -> bool:
        return any(run.backward for run in self.runs)


class StepLog:
    def __init__(self) -> None:
        self.current, self._previous = LoggedStep(), LoggedStep()
        self._times: deque[tuple[float, float]] = deque(maxlen=_TIMED_STEPS)
        self._known = weakref.WeakSet[Plan]()
        self._training: int | None = None
        """The thread that is in a call of the model with gradients."""

    @contextlib.contextmanager
    def training(self, parameters: Mapping[str, torch.Tensor]) -> Iterator[None]:
        if (is_done := self.current.has_backward()) or not 0 < self.current.calls < _MOST_CALLS:
            with private.as_plain_tensors():
                held = [p.grad for p in parameters.values() if p.grad is not None]
                ended, self.current = self.current, LoggedStep(sum(map(own_bytes, held)))
            if is_done:
                plans = {run.plan for run in ended.runs}
                if self._known.issuperset(plans):  # or else it has made one
                    whole = self.current.start - ended.start
                    self._times.append((whole, whole - ended.seconds))
                self._known.update(plans)
                self._previous = ended
        self.current.calls += 1
        outer, self._training = self._training, threading.get_ident()
        try:
            yield
        except BaseException:
            self.current.calls = 0  # so the next call starts a step
            raise
        finally:
            self._training = outer

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[RunLog | None]:
        """A checkpoint's second run, a backward pass after the first, and what other threads run
        meanwhile are left out."""
        step, start = self.current, time.perf_counter()
        if run.backward:
            is_due = step.runs.count(run) < step.runs.count(run._replace(backward=False))
        else:
            is_due = self._training == threading.get_ident()
        if not (is_due and step.lock.acquire(blocking=False)):
            yield None
            return
        try:
            step.runs.append(run)
            yield step.log
        finally:
            step.seconds += time.perf_counter() - start
            step.lock.release()

    def with_run(self, run: Run) -> LoggedStep:
        """The step that has just come to this run, or else one of that alone."""
        is_logged = self.current.runs[-1:] == [run]
        return self.current if is_logged else LoggedStep(runs=[run._replace(backward=False)])

    def latest(self) -> LoggedStep:
        """The last whole one, if there is one."""
        is_whole = self.current.has_backward() or not self._previous.runs
        return self.current if is_whole else self._previous

    def usual_seconds(self) -> tuple[float, float] | None:
        """From one step's start to the next, and the part of that outside the graphs."""
        return statistics.median_low(self._times) if self._times else None


def own_bytes(tensor: torch.Tensor) -> int:
    part = local_part(tensor)
    return part.numel() * part.itemsize
