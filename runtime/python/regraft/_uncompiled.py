"""Says which code runs uncompiled, and why."""

import time
from pathlib import PurePath
from traceback import FrameSummary

from regraft import _private
from regraft._errors import first_line
from regraft._translate import is_plumbing


def left_by_regraft(reason: str) -> str:
    code = _private.code_being_compiled()
    if code is None:
        return reason
    return _note(FrameSummary(code.co_filename, code.co_firstlineno, code.co_name), reason)


class LeftByDynamo:
    """From the moment that it is made."""

    def __init__(self) -> None:
        self._start, self._breaks = time.time(), len(_private.graph_breaks())

    def frames(self) -> list[str]:
        given_up = _private.frames_given_up(self._start)
        return [_note(frame, f"Dynamo gave up: {first_line(why)}") for frame, why in given_up]

    def calls(self) -> list[str]:
        """Our own functions break the graph too, but only in code that is not compiled anyway."""
        notes = []
        for cause in _private.graph_breaks()[self._breaks :]:
            if cause.user_stack and not _is_ours(cause.user_stack[-1]):
                users = [frame for frame in cause.user_stack if not is_plumbing(frame.filename)]
                reason = f"the graph breaks: {first_line(cause.reason)}"
                notes.append(_note((users or cause.user_stack)[-1], reason))
        return notes


def _is_ours(frame: FrameSummary) -> bool:
    return PurePath(frame.filename).parent == PurePath(__file__).parent


def _note(frame: FrameSummary, reason: str) -> str:
    if _is_ours(frame):
        return f"the model's call: {reason}"
    return f"{PurePath(frame.filename).name}:{frame.lineno}: in {frame.name}: {reason}"
