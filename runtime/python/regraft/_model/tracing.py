"""Makes Dynamo trace a model as Python would run it, for the length of one call of the model.

Where Dynamo's own way would change a result, the graph breaks or the call is put off. All of this
uses its private interfaces, and tests/python/test_tracing.py checks it.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NoReturn

import torch
import torch._functorch.config
from torch import nn
from torch._dynamo import config
from torch._dynamo.exc import BackendCompilerFailed, unimplemented
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables import ConstantVariable, TensorVariable, UserDefinedObjectVariable
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable, RandomVariable
from torch.distributed.tensor import DTensor

from regraft._compat import private
from regraft._compat.functions import is_draw
from regraft._distributed.unshard import unsharded

# PyTorch 2.11 has only a global recompile limit, which counts all models together.
_OLD_DYNAMO = torch.__version__ < "2.14"
_GETATTR = "var_getattr" if "var_getattr" in vars(TensorVariable) else "tp_getattro_impl"
_ALIASING_CHECK = [n for n in ["check_custom_op_aliasing"] if hasattr(torch._functorch.config, n)]
_OWN = "regraft.compile"
_LEVELS = logging.getLevelNamesMapping()


def compile_apart(
    function: Callable[..., Any], backend: Callable[..., Any], recompile_limit: int
) -> Callable[..., Any]:
    """`torch.compile` with a limit of its own. Call the result under `dynamo_settings`."""
    backend.__name__ = _OWN
    own: dict[str, Any] = {"recompile_limit": recompile_limit, "isolate_recompiles": True}
    return torch.compile(function, backend=backend, **({} if _OLD_DYNAMO else own))


@torch.compiler.assume_constant_result
def is_own_trace() -> bool:
    """And not that of a `torch.compile` of the user's, around the model or inside it."""
    return getattr(InstructionTranslator.current_tx().output.compiler_fn, "__name__", "") == _OWN


@contextlib.contextmanager
def dynamo_settings(recompile_limit: int) -> Iterator[None]:
    """Also, NumPy's generator breaks the graph, a new hook is noticed, a device guard keeps its
    region, and our errors stay our own."""
    by_version: dict[str, Any] = {"recompile_limit": recompile_limit} if _OLD_DYNAMO else {}
    if private.reorders_guards():
        by_version["canonicalize_output_graph_node_order"] = False
    settings = config.patch(
        use_numpy_random_stream=True,
        accumulated_recompile_limit=config.accumulated_recompile_limit + 64 * recompile_limit,
        skip_nnmodule_hook_guards=False,
        **by_version,
    )
    # AOTAutograd would send each operator of a first call through Python, which loses its errors.
    unchecked = torch._functorch.config.patch(dict.fromkeys(_ALIASING_CHECK, False))
    _calls.append(None)
    _install(_OURS)
    try:
        with settings, unchecked:
            yield
    except BackendCompilerFailed as failure:
        if type(failure.inner_exception).__module__ == "regraft":
            raise failure.inner_exception from None
        raise
    finally:
        _calls.pop()
        _install(_OURS if _calls else _THEIRS)


def _install(methods: dict[tuple[type, str], Any]) -> None:
    for (owner, name), method in methods.items():
        setattr(owner, name, method)


def _break_graph(reason: str) -> NoReturn:
    unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def _defer_logging(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Until the graph has run. Dynamo's own way to do so loses the calls in inlined functions. A
    tensor in a message that is written breaks the graph, which may still change it."""
    level = _LEVELS.get(name.removesuffix("_once").upper())
    theirs = _THEIRS[LoggingLoggerVariable, "call_method"]
    if level is None or kwargs or logger.source is None:
        return theirs(logger, tx, name, args, kwargs)
    is_written = logger.value.isEnabledFor(level) or not tx.output.is_root_tracer()
    if is_written and not all(argument.is_python_constant() for argument in args):
        return theirs(logger, tx, name, args, kwargs)
    where = tx.frame_summary()
    place = ConstantVariable.create((name, where.filename, where.lineno, where.name))
    log = DebuggingVariable(_log, source=AttrSource(tx.import_source(__name__), "_log"))
    tx.output.root_tx.debug_locals.append((log, [logger, place, *args]))
    return ConstantVariable.create(None)


@private.never_compiled
def _log(logger: logging.Logger, place: tuple[str, str, int, str], *args: object) -> None:
    def locate(record: logging.LogRecord) -> bool:
        _, record.pathname, record.lineno, record.funcName = place
        record.filename, record.module = PurePath(place[1]).name, PurePath(place[1]).stem
        return True

    logger.filters.insert(0, locate)
    try:
        getattr(logger, place[0])(*args)
    finally:
        logger.filters.remove(locate)


def _refuse_generator(*_: object, **__: object) -> None:
    """Dynamo would repeat at every call what it drew while it traced."""
    _break_graph("Python's random generator is drawn from")


def _call_cached(wrapper: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo passes over an `lru_cache`, so it would draw anew what should be remembered."""
    graph = tx.output.graph
    before = len(graph.nodes)
    result = _THEIRS[WrapperUserFunctionVariable, "call_function"](wrapper, tx, args, kwargs)
    added = itertools.islice(reversed(graph.nodes), max(len(graph.nodes) - before, 0))
    if hasattr(wrapper.wrapper_obj, "cache_info") and any(is_draw(n.target) for n in added):
        _break_graph("a cached function draws random numbers")
    return result


def _is_marker(tensor: TensorVariable) -> bool:
    return tensor.proxy.node.target is unsharded


def _marker_attribute(tensor: TensorVariable, tx: Any, name: str) -> Any:
    """A marker has neither its parameter's gradient nor what the user has noted on that."""
    is_own = name == "grad" or not (name.startswith("__") or hasattr(torch.Tensor, name))
    if is_own and _is_marker(tensor):
        _break_graph(f"a parameter's attribute {name} is read")
    return _THEIRS[TensorVariable, _GETATTR](tensor, tx, name)


def _store_attribute(
    effects: SideEffects, owner: Any, name: str, *others: Any, **named: Any
) -> Any:
    if isinstance(owner, TensorVariable) and _is_marker(owner):
        _break_graph(f"a parameter's attribute {name} is set")
    return _THEIRS[SideEffects, "store_attr"](effects, owner, name, *others, **named)


def _marker_type(tensor: TensorVariable) -> Any:
    return nn.Parameter if _is_marker(tensor) else _THEIRS[TensorVariable, "python_type"](tensor)


_OURS: dict[tuple[type, str], Any] = {
    (LoggingLoggerVariable, "call_method"): _defer_logging,
    (RandomVariable, "__init__"): _refuse_generator,
    (UserDefinedObjectVariable, "_supported_random_functions"): staticmethod(set),
    (WrapperUserFunctionVariable, "call_function"): _call_cached,
    (TensorVariable, _GETATTR): _marker_attribute,
    (TensorVariable, "python_type"): _marker_type,
    (SideEffects, "store_attr"): _store_attribute,
}
_THEIRS = {(owner, name): vars(owner)[name] for owner, name in _OURS}
_calls: list[None] = []
"""One item for each call of a model that is under way, on any thread."""


class _TracedDTensor(DTensor):
    """Dynamo would give it DTensor's rules, so any use but a marker breaks the graph."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        target = getattr(get_current_node(), "target", unsharded)
        passes_it_on = target is unsharded or isinstance(target, private.HigherOrderOperator)
        if not passes_it_on and function.__name__ != "__get__":
            _break_graph("a sharded tensor is used, and not as its module's attribute")
        with private.as_plain_tensors():
            return function(*args, **(kwargs or {}))


def traced_dtensor(*flattened: Any) -> DTensor:
    """What Dynamo traces in the place of a sharded tensor."""
    if private.code_being_compiled() is not None and not is_own_trace():
        _break_graph("a sharded tensor would be the input of another compiler's graph")
    made = DTensor.__tensor_unflatten__(*flattened)
    if _calls:
        made.__class__ = _TracedDTensor
    return made  # type: ignore[no-any-return]
