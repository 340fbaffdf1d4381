"""Traces a frame again, once its trace has shown that an assumption was wrong."""

from collections.abc import Hashable
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._guards import CompileContext

from regraft._tracing.overrides import instead_of

_findings: WeakKeyDictionary[CompileContext, set[Hashable]] = WeakKeyDictionary()


class _Restart(BaseException):
    """Dynamo would take an `Exception` from a fake tensor's operator for the model's own."""


def findings() -> set[Hashable]:
    """Of the earlier attempts at this frame."""
    return _findings.setdefault(CompileContext.get(), set())


def restart(*found: Hashable) -> NoReturn:
    findings().update(found)
    raise _Restart


@instead_of(InstructionTranslatorBase, "run")
def _run(theirs: Any, tx: Any) -> None:
    try:
        theirs(tx)
    except _Restart:
        if not isinstance(tx, InstructionTranslator):
            raise
        tx.speculation_log.clear()
        raise RestartAnalysis from None
