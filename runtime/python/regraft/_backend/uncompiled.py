"""Says which code runs uncompiled, and why."""

import logging
import re
import time
import types
from pathlib import PurePath
from traceback import FrameSummary

from regraft._compat import private
from regraft._fx.nodes import is_plumbing
from regraft._support.errors import first_line
from regraft._support.installation import PACKAGE

_IN_WORDS = {
    "comprehension_graph_break": "a comprehension cannot be traced",
    "step_unsupported": "what it calls here cannot be traced",
}


def at_compiled_code(reason: str) -> str:
    """With the place of the function that Dynamo is compiling."""
    code = private.code_being_compiled()
    return reason if code is None else at_code(code, reason)


def at_code(code: types.CodeType, reason: str) -> str:
    return _note(FrameSummary(code.co_filename, code.co_firstlineno, code.co_name), reason)


class LeftByDynamo:
    """From the moment that it is made."""

    def __init__(self) -> None:
        self._start, self._breaks = time.time(), len(private.graph_breaks())

    def frames(self) -> list[tuple[FrameSummary, str]]:
        return private.frames_given_up(self._start)

    def notes(self) -> list[str]:
        """One for each place. Our own functions break the graph too, but only in code that is not
        compiled anyway."""
        notes: dict[tuple[str, int | None], str] = {}
        for cause in private.graph_breaks()[self._breaks :]:
            if cause.user_stack and not _is_ours(cause.user_stack[-1]):
                users = [frame for frame in cause.user_stack if _is_users(frame.filename)]
                frame = (users or cause.user_stack)[-1]
                note = _note(frame, f"the graph breaks: {_explanation(cause.reason)}")
                notes.setdefault((frame.filename, frame.lineno), note)
        for frame, why in self.frames():
            if not (notes and _is_ours(frame)) and "recompile_limit" not in why:
                note = _note(frame, f"only what it calls is compiled: {_explanation(why)}")
                notes.setdefault((frame.filename, frame.lineno), note)
        return list(notes.values())


def _explanation(reason: str) -> str:
    """Dynamo's first line is often only its own name for the cause."""
    line = first_line(reason.partition("Explanation: ")[2] or reason)
    line = _IN_WORDS.get(line, line)
    if line.startswith("Dynamo does not support this"):
        line = first_line(reason)
    if line.startswith("Consider annotating"):
        return "it asks about a number that the data decides"
    return re.split(r"(?<!e\.g|i\.e)\. ", line)[0]


def _is_users(file: str) -> bool:
    return not is_plumbing(file) and file != logging.__file__


def _is_ours(frame: FrameSummary) -> bool:
    return PurePath(frame.filename).is_relative_to(PACKAGE)


def _note(frame: FrameSummary, reason: str) -> str:
    if _is_ours(frame) or not frame.filename:
        return f"the model's call: {reason}"
    function = re.sub(r"^torch_dynamo_resume_in_(.*?)(_at_\d+)+$", r"\1", frame.name)
    return f"{PurePath(frame.filename).name}:{frame.lineno}: in {function}: {reason}"
