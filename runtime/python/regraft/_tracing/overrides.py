"""Replaces some of Dynamo's methods, for as long as a compiled model is being called."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import nn
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator

F = TypeVar("F", bound=Callable[..., Any])

OWN_BACKEND = "regraft.compile"
"""The name of each model's backend."""


class Account(Protocol):
    """Of a model's compiles."""

    def frame(self) -> contextlib.AbstractContextManager[None]: ...
    def note_cause(self, change: str) -> None: ...
    def refuses(self, code: types.CodeType) -> bool: ...


@dataclass(frozen=True)
class ModelCall:
    model: nn.Module
    arguments: object
    is_dynamic: bool
    """Whether the batch's sizes are symbolic from the first trace."""
    has_blocks: bool
    """Whether repeated blocks are traced once."""
    account: Account | None


_ours: dict[tuple[Any, str], Any] = {}
_theirs: dict[tuple[Any, str], Any] = {}
_calls: list[tuple[int, ModelCall]] = []
"""Those under way, each with its thread."""


def instead_of(owner: Any, name: str) -> Callable[[F], F]:
    """The function gets the original before that one's arguments."""

    def note(function: F) -> F:
        original = vars(owner)[name]
        _theirs.setdefault((owner, name), original)
        inner = _ours.get((owner, name), original)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(inner, *args, **kwargs)

        _ours[owner, name] = replacement
        return function

    return note


@contextlib.contextmanager
def overriding(call: ModelCall) -> Iterator[None]:
    _calls.append(own := (threading.get_ident(), call))
    _install(_ours)
    try:
        yield
    finally:
        _calls[:] = [each for each in _calls if each is not own]
        _install(_ours if _calls else _theirs)


def _install(methods: dict[tuple[Any, str], Any]) -> None:
    for (owner, name), method in methods.items():
        setattr(owner, name, method)


def current_call() -> ModelCall | None:
    """The innermost of this thread."""
    return next((call for thread, call in _calls[::-1] if thread == threading.get_ident()), None)


def traced_call(tx: Any) -> ModelCall | None:
    """None under a `torch.compile` of the user's, around the model or inside it."""
    return current_call() if getattr(tx.output.compiler_fn, "__name__", "") == OWN_BACKEND else None


@torch.compiler.assume_constant_result
def is_own_trace() -> bool:
    return traced_call(InstructionTranslator.current_tx()) is not None


def break_graph(reason: str) -> NoReturn:
    unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def install_check(source: Any, check: Callable[[Any], bool], claim: str) -> None:
    """As a guard of the frame, on the value at that source."""

    def regraft_check(builder: Any, guard: Any) -> None:
        manager = builder.get_guard_manager(guard)
        manager.add_lambda_guard(check, [f"{guard.name} {claim}"], guard.user_stack)

    install_guard(source.make_guard(regraft_check))
