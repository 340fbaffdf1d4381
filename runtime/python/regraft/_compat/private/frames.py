"""Which frames Dynamo compiles, and what became of them."""

import traceback
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch._dynamo.eval_frame import skip_code

F = TypeVar("F", bound=Callable[..., Any])


def never_a_frame(function: F) -> F:
    """Dynamo still inlines the function and compiles what it calls, but never it on its own."""
    skip_code(function.__code__)
    return function


def never_compiled(function: F) -> F:
    """Nor is anything that it calls. Unlike `torch.compiler.disable`, this costs a call nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def forget_compilations(function: Callable[..., Any]) -> None:
    """Dynamo's guards outlive their code, in finalizers of classes that have nothing left to do."""
    frames: Any = torch._dynamo.eval_frame
    own = [entry.guard_manager for entry in frames._debug_get_cache_entry_list(function.__code__)]
    frames.reset_code(function.__code__)
    for finalizer, call in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        guards = getattr(getattr(call.func, "func", None), "__self__", None)
        is_dynamos = isinstance(guards, torch._dynamo.guards.CheckFunctionManager)
        if is_dynamos and getattr(guards, "guard_manager", None) in own:
            finalizer.detach()


def is_asked_for_example(function: object) -> bool:
    """Whether Dynamo is running its node on fake tensors, only to learn the result's type."""
    return getattr(torch._dynamo.utils.get_current_node(), "target", None) is function


def is_tracing() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def code_being_compiled() -> types.CodeType | None:
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return None if tracer is None else tracer.f_code


def frames_traced() -> int:
    return torch._dynamo.utils.counters["frames"]["total"]


def frames_given_up(since: float) -> list[tuple[traceback.FrameSummary, str]]:
    """Those that Dynamo has left uncompiled after that `time.time()`, with its reasons."""
    metrics = torch._dynamo.utils.get_compilation_metrics()
    recent = (m for m in metrics if (m.start_time_us or 0) >= since * 1e6)
    last = {(m.co_filename or "", m.co_firstlineno, m.co_name or ""): m.fail_reason for m in recent}
    return [(traceback.FrameSummary(*place), reason) for place, reason in last.items() if reason]


def graph_breaks() -> Sequence[Any]:
    """All so far. Each has a `reason` and a `user_stack`."""
    return torch._dynamo.utils.graph_break_reasons


def retry_frames_given_up() -> None:
    """Dynamo never again compiles a function that has once raised while it was traced."""
    metrics = torch._dynamo.utils.get_compilation_metrics()
    failed = {(m.co_filename, m.co_firstlineno, m.co_name) for m in metrics if m.fail_type}
    for reference in list(torch._dynamo.convert_frame.input_codes.seen):
        code: Any = reference()
        if code is not None and (code.co_filename, code.co_firstlineno, code.co_name) in failed:
            torch._dynamo.eval_frame.reset_code(code)  # type: ignore[attr-defined]


def mark_dynamic(tensor: torch.Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)
