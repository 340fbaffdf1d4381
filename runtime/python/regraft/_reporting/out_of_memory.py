"""Adds the plan to an error for want of memory."""

import contextlib
from collections.abc import Iterator

import torch

from regraft._planning.planner import Planner
from regraft._planning.step_log import Run
from regraft._reporting import text
from regraft._reporting.report import Report

_HEADING = "regraft's plan for this step, with what it had measured so far:"


@contextlib.contextmanager
def explaining(planner: Planner, run: Run) -> Iterator[None]:
    """The error keeps its type and its one argument, by which trainers know it."""
    try:
        yield
    except RuntimeError as error:
        is_lack = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
        if is_lack and _HEADING not in str(error):
            (told := Report()).describe(planner, planner.log.with_run(run))
            error.args = (f"{error}\n\n{_HEADING}\n{text.memory_screen(told, told.advice[-1:])}",)
        raise
