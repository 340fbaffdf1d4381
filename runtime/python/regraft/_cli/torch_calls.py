"""What the command's host asks of PyTorch about a graph of one call."""

import logging
from collections.abc import Sequence

from regraft._engine import spell
from regraft._fx.evaluation import evaluate
from regraft._fx.fake_types import types_of_call
from regraft._ir.terms import Node

__all__ = ["evaluate", "infer_types"]


def infer_types(nodes: Sequence[Node]) -> list[str] | str | None:
    logging.disable(logging.ERROR)  # it logs a traceback for each call that it rejects
    found = types_of_call(nodes[-2].op, nodes[-2].arguments)
    return list(map(spell, found)) if isinstance(found, list) else found
