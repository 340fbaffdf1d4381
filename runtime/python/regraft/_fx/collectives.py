"""The comm dialect as PyTorch operators, for graphs that another compiler runs.

Each call takes a token and gives the next, so no compiler can reorder or drop one. A compiler may
reuse an operand's memory as soon as a call has returned, so a collective sends a copy.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from regraft._compat.literals import from_word
from regraft._ir.terms import Node, TensorType, Value, Word
from regraft._runtime import CommContext, Session

_COPY_BY_THEMSELVES = {
    *("comm.all_gather_many", "comm.reduce_scatter_many", "comm.all_reduce_many"),
    *("comm.all_reduce", "comm.defer", "comm.add_deferred"),
}


class _Run(threading.local):
    session: Session
    calls: Sequence[Node]
    started: int
    pending: dict[tuple[int, int], torch.Tensor]


_run = _Run()


@contextlib.contextmanager
def communicating(calls: Sequence[Node], comm: CommContext) -> Iterator[None]:
    """Around one run of a graph, whose `start` operators are numbered as `calls` are."""
    _run.session, _run.calls, _run.started, _run.pending = Session(comm), calls, 0, {}
    try:
        yield
    except Exception:
        with contextlib.suppress(Exception):  # the first error is the cause
            _serve_peers()
        raise
    finally:
        vars(_run).clear()


def _serve_peers() -> None:
    """As the native executor does, so that no other rank waits for ever."""
    for node in _run.calls[_run.started :]:
        _run.session.call(node.op, _arguments(node.arguments, None))
    _run.session.finish()


def _arguments(terms: Sequence[Any], operands: Iterator[torch.Tensor] | None) -> list[Any]:
    def given(term: Any) -> Any:
        match term:
            case list():
                return _arguments(term, operands)
            case Word(name):
                return from_word(name)
            case Value(type=TensorType(dtype, shape, device)) if operands is None:
                return torch.zeros(shape, dtype=from_word(dtype), device=device)  # type: ignore[arg-type]
            case Value() if operands is not None:
                return next(operands)
        return term

    return list(map(given, terms))


@torch.library.custom_op("regraft::start", mutates_args=())
def start(token: torch.Tensor, number: int, operands: list[torch.Tensor]) -> torch.Tensor:
    node = _run.calls[number]
    _run.started = len(_run.calls)  # if this fails, another message would only wait again
    if node.op not in _COPY_BY_THEMSELVES:
        operands = [operand.clone() for operand in operands]
    results = _run.session.call(node.op, _arguments(node.arguments, iter(operands)))
    _run.started = number + 1
    _run.pending.update(
        zip(zip(itertools.repeat(number), itertools.count()), results, strict=False)
    )
    return token.clone()


@torch.library.custom_op("regraft::wait", mutates_args=())
def wait(
    token: torch.Tensor,
    number: int,
    index: int,
    shape: list[int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    _run.session.wait(result := _run.pending.pop((number, index)))
    kept = _run.calls[number].op == "comm.all_gather_once"  # and a compiler may overwrite a result
    return token.clone(), result.clone() if kept else result.contiguous().detach()


@start.register_fake
def _start_fake(token: torch.Tensor, number: int, operands: list[torch.Tensor]) -> torch.Tensor:
    return torch.empty_like(token)


@wait.register_fake
def _wait_fake(
    token: torch.Tensor,
    number: int,
    index: int,
    shape: list[int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(token), torch.empty(shape, dtype=dtype, device=device)
