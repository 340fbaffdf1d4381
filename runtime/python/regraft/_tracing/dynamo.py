"""Takes a model's calls through Dynamo, with all of this package's changes to it."""

import contextlib
import gc
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._functorch.config
from torch._dynamo import config, convert_frame
from torch._dynamo.exc import BackendCompilerFailed, InternalTorchDynamoError, Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from regraft._compat import private
from regraft._fx.nodes import example
from regraft._support.errors import first_line
from regraft._tracing import (  # noqa: F401
    branches,
    counters,
    first_calls,
    scans,
    scoped_variables,
    semantics,
    sizes,
    twins,
)
from regraft._tracing.input_gradients import without_repeated_hooks
from regraft._tracing.overrides import OWN_BACKEND, ModelCall, current_call, instead_of, overriding

RECOMPILE_LIMIT = 32
CALL_PREFIX = "regraft_call_"
"""Of the name of the frame that a model's call starts from."""

_OLD_DYNAMO = torch.__version__ < "2.14"
_ALIASING_CHECK = [n for n in ["check_custom_op_aliasing"] if hasattr(torch._functorch.config, n)]
_frames: list[types.CodeType | None] = []
"""Those that Dynamo is compiling, under its lock. None stands for another backend's."""


class _SizedByData(BaseException):
    """Dynamo would take an `Exception` for the backend's failure."""


_UNDECIDED = (GuardOnDataDependentSymNode, _SizedByData)


def retry_if_sized_by_data(graph: GraphModule) -> None:
    """For one that cannot be compiled."""
    values = private.tree_leaves([example(node) for node in graph.graph.nodes])
    is_own = _frames and _frames[-1] is not None and config.capture_scalar_outputs
    if is_own and any(map(private.depends_on_data, values)):
        raise _SizedByData


def is_whole_call() -> bool:
    """Whether the graph that is being compiled is all of a model's call."""
    code = _frames[-1] if _frames else None
    if code is None or not code.co_name.startswith(CALL_PREFIX):
        return False
    return not InstructionTranslator.current_tx().output.compile_subgraph_reason.graph_break


def compile_apart(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, with graphs that no other model shares. Call the result under `tracing`."""
    backend.__name__ = OWN_BACKEND
    own: dict[str, Any] = {"recompile_limit": RECOMPILE_LIMIT, "isolate_recompiles": True}
    return torch.compile(function, backend=backend, **({} if _OLD_DYNAMO else own))


@contextlib.contextmanager
def tracing(call: ModelCall) -> Iterator[None]:
    """Also, NumPy's generator breaks the graph, a new hook is noticed, a device guard keeps its
    region, sizes may depend on the data, and our errors stay our own."""
    by_version: dict[str, Any] = {"recompile_limit": RECOMPILE_LIMIT} if _OLD_DYNAMO else {}
    if private.reorders_guards():
        by_version["canonicalize_output_graph_node_order"] = False
    settings = config.patch(
        use_numpy_random_stream=True,
        skip_nnmodule_hook_guards=False,
        capture_dynamic_output_shape_ops=True,
        capture_scalar_outputs=True,
        allow_unspec_int_on_nn_module=True,
        use_recursive_dict_tags_for_guards=False,  # by which PyTorch 2.11 would skip our guards
        **by_version,
    )
    # AOTAutograd would send each operator of a first call through Python, which loses its errors.
    unchecked = torch._functorch.config.patch(dict.fromkeys(_ALIASING_CHECK, False))
    try:
        with overriding(call), settings, unchecked, without_repeated_hooks(call.model):
            yield
    except BackendCompilerFailed as failure:
        if type(failure.inner_exception).__module__ == "regraft":
            raise failure.inner_exception from None
        raise


@instead_of(convert_frame, "_compile")
def _compile_frame(theirs: Any, *args: Any, **kwargs: Any) -> Any:
    """Tracing makes millions of objects that live until its end, so the collector rests. Where a
    size that the data decides cannot be followed, a second trace breaks the graph at its source."""
    code, _, variables, *_, backend = args[:6]
    is_own = getattr(backend, "__name__", "") == OWN_BACKEND
    if is_own and _is_kernel(variables):
        return ConvertFrameReturn()
    account, collects = getattr(current_call(), "account", None), gc.isenabled()
    gc.disable()
    _frames.append(code if is_own else None)
    try:
        with contextlib.nullcontext() if account is None else account.frame():
            with contextlib.suppress(*_UNDECIDED * (_frames[-1] is not None)):
                return theirs(*args, **kwargs)
            with config.patch(capture_dynamic_output_shape_ops=False, capture_scalar_outputs=False):
                return theirs(*args, **kwargs)
    except (InternalTorchDynamoError, AssertionError, *_UNDECIDED) as error:
        if _frames[-1] is None:
            raise
        # Tracing has changed nothing, so the function can still run as it is.
        raise Unsupported(f"Dynamo has failed: {first_line(error)}") from error
    finally:
        _frames.pop()
        if collects:
            gc.enable()


def _is_kernel(variables: dict[str, object]) -> bool:
    """A part of an autograd Function that could not be traced. With no module it has no weight to
    gather, and with no backward nothing to plan."""
    has_module = any(isinstance(value, torch.nn.Module) for value in variables.values())
    return private.in_custom_function() and not has_module


@instead_of(convert_frame, "exceeds_recompile_limit")
def _exceeds_limit(theirs: Any, *args: Any) -> Any:
    """Dynamo's own count would take each module of a class for a recompile of that class's code."""
    if (code := _frames[-1]) is None:
        return theirs(*args)
    account = getattr(current_call(), "account", None)
    return account is not None and account.refuses(code), "recompile_limit"


@instead_of(convert_frame, "get_and_maybe_log_recompilation_reasons")
def _note_cause(theirs: Any, *args: Any, **kwargs: Any) -> Any:
    reasons = theirs(*args, **kwargs)
    if reasons and (account := getattr(current_call(), "account", None)):
        account.note_cause(readable_guard(reasons[0]))
    return reasons


def readable_guard(failure: str) -> str:
    """Dynamo names a value by its way from the frame, through the tables of each module."""
    guard = re.sub(r"^[\d/]+: ", "", first_line(failure)).partition("  #")[0]
    guard = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", guard)
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", guard)
    guard = re.sub(r"^___check_(type|obj)_id\((.*), \d+\).*", r"\2 is the same", guard)
    guard = re.sub(r"^GLOBAL_STATE changed: (.*\S)", r"on PyTorch's \1", guard)
    guard = guard.partition(". Guard failed on a parameter")[0].strip()
    return re.sub(r"\bkwargs\['(\w+)'\]", r"\1", guard)


@instead_of(InstructionTranslatorBase, "frame_summary")
def _without_columns(theirs: Any, tx: Any) -> Any:
    """Python would parse each line of each node's stack to underline it, an eighth of the time."""
    summary = theirs(tx)
    summary.colno = summary.end_colno = None
    return summary
