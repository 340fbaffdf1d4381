"""Makes Dynamo trace a model as Python would run it.

Where Dynamo's own way would change a result, the graph breaks or the call is put off.
"""

import itertools
import logging
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import nn
from torch._dynamo import utils
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    UserDefinedObjectVariable,
    builder,
)
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.lists import SizeVariable
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable, RandomVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.distributed.tensor import DTensor

from regraft._compat import private
from regraft._compat.functions import is_draw
from regraft._distributed.unshard import unsharded
from regraft._fx.nodes import is_dense
from regraft._tracing.overrides import (
    break_graph,
    current_call,
    install_check,
    instead_of,
    is_own_trace,
)

GETATTR = "var_getattr" if "var_getattr" in vars(TensorVariable) else "tp_getattro_impl"
_LEVELS = logging.getLevelNamesMapping()


@instead_of(LoggingLoggerVariable, "call_method")
def _defer_logging(theirs: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Until the graph has run. Dynamo's own way to do so loses the calls in inlined functions. A
    tensor in a message that is written breaks the graph, which may still change it."""
    level = _LEVELS.get(name.removesuffix("_once").upper())
    if level is None or kwargs or logger.source is None:
        return theirs(logger, tx, name, args, kwargs)
    is_written = logger.value.isEnabledFor(level) or not tx.output.is_root_tracer()
    sizes = (SizeVariable, SymNodeVariable) * tx.output.is_root_tracer()
    if is_written and not all(isinstance(a, sizes) or a.is_python_constant() for a in args):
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


@instead_of(RandomVariable, "__init__")
def _refuse_generator(*_: object, **__: object) -> None:
    """Dynamo would repeat at every call what it drew while it traced."""
    break_graph("Python's random generator is drawn from")


@instead_of(UserDefinedObjectVariable, "_supported_random_functions")
def _know_no_draws(*_: object) -> set[object]:
    return set()


@instead_of(WrapperUserFunctionVariable, "call_function")
def _call_cached(theirs: Any, wrapper: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo passes over an `lru_cache`, so it would draw anew what should be remembered."""
    graph = tx.output.graph
    before = len(graph.nodes)
    result = theirs(wrapper, tx, args, kwargs)
    added = itertools.islice(reversed(graph.nodes), max(len(graph.nodes) - before, 0))
    if hasattr(wrapper.wrapper_obj, "cache_info") and any(is_draw(n.target) for n in added):
        break_graph("a cached function draws random numbers")
    return result


@instead_of(utils, "run_node")
def _count_writes(theirs: Any, tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
    """A tensor's version tells that it was written, but a custom operator need not raise it."""
    result = theirs(tracer, node, args, kwargs, module)
    if private.is_custom_operator(node.target):
        written = private.tree_leaves(private.written_arguments(node.target, args, kwargs))
        torch.autograd.graph.increment_version([t for t in written if isinstance(t, torch.Tensor)])
    return result


@instead_of(builder, "wrap_to_fake_tensor_and_record")
def _start_unwritten(theirs: Any, value: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Giving an input's fake an offset, or another's storage, counts as a write."""
    fake = theirs(value, tx, *args, **kwargs)
    is_input = type(value) is torch.Tensor and is_dense(fake) and private.is_fake(fake)
    if is_input and not fake.is_inference():
        seen, base = vars(tx.output).setdefault("regraft_bases", {}), fake._base
        base = fake if base is None else base
        if id(base) not in seen:
            torch._C._autograd._unsafe_set_version_counter((fake,), (0,))
        seen[id(base)] = base
    return fake


def _is_marker(tensor: TensorVariable) -> bool:
    return tensor.proxy.node.target is unsharded


@instead_of(TensorVariable, GETATTR)
def _marker_attribute(theirs: Any, tensor: TensorVariable, tx: Any, name: str) -> Any:
    """A marker has neither its parameter's gradient nor what the user has noted on that."""
    is_own = name == "grad" or not (name.startswith("__") or hasattr(torch.Tensor, name))
    if is_own and _is_marker(tensor):
        break_graph(f"a parameter's attribute {name} is read")
    return theirs(tensor, tx, name)


@instead_of(TensorVariable, "call_obj_hasattr")
def _marker_has(theirs: Any, tensor: TensorVariable, tx: Any, name: str) -> Any:
    """Libraries ask any weight for their own marks, as DeepSpeed's `linear` does. A repeated block
    is traced once, so the answer must hold for all of the model's."""

    def is_absent(_: object = None) -> bool:
        call = current_call()
        return call is not None and not any(hasattr(p, name) for p in call.model.parameters())

    if not _is_marker(tensor):
        return theirs(tensor, tx, name)
    absent = vars(tx.output).setdefault("regraft_absent", set())
    if name not in absent:
        if not is_absent():
            return theirs(tensor, tx, name)
        absent.add(name)
        install_check(tx.import_source(__name__), is_absent, f"finds no parameter with {name}")
    return ConstantVariable.create(False)


@instead_of(SideEffects, "store_attr")
def _store_attribute(
    theirs: Any, effects: SideEffects, owner: Any, name: str, *others: Any, **named: Any
) -> Any:
    if isinstance(owner, TensorVariable) and _is_marker(owner):
        break_graph(f"a parameter's attribute {name} is set")
    return theirs(effects, owner, name, *others, **named)


@instead_of(TensorVariable, "python_type")
def _marker_type(theirs: Any, tensor: TensorVariable) -> Any:
    return nn.Parameter if _is_marker(tensor) else theirs(tensor)


class _TracedDTensor(DTensor):
    """Dynamo would give it DTensor's rules, so any use but a marker breaks the graph."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        target = getattr(get_current_node(), "target", unsharded)
        passes_it_on = target is unsharded or isinstance(target, private.HigherOrderOperator)
        if not passes_it_on and function.__name__ != "__get__":
            break_graph("a sharded tensor is used, and not as its module's attribute")
        with private.as_plain_tensors():
            return function(*args, **(kwargs or {}))


def traced_dtensor(*flattened: Any) -> DTensor:
    """What Dynamo traces in the place of a sharded tensor."""
    if private.code_being_compiled() is not None and not is_own_trace():
        break_graph("a sharded tensor would be the input of another compiler's graph")
    made = DTensor.__tensor_unflatten__(*flattened)
    if current_call() is not None:
        made.__class__ = _TracedDTensor
    return made  # type: ignore[no-any-return]
