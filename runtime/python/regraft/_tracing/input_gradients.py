"""Traces the hook by which transformers and peft make a frozen embedding's result need a gradient.

They do so for the sake of an uncompiled checkpoint, and nobody reads that gradient. So the call is
left out, unless anything could tell. Then the frame is traced again, and its graph breaks there.
"""

import contextlib
import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch._dynamo.variables import TensorVariable
from torch.fx import GraphModule, Node

from regraft._compat import private
from regraft._fx.nodes import example, is_dense
from regraft._tracing.overrides import instead_of, traced_call
from regraft._tracing.restarts import findings, restart
from regraft._tracing.semantics import GETATTR

_LEFT_OUT, _NEEDED = "regraft_needs_gradient", "an activation's requires_grad_ is needed"
_TELLING = ("requires_grad", "grad", "grad_fn", "is_leaf", "register_hook", "retain_grad")
_HARMLESS = ("RESUME", "NOP", "LOAD_", "KW_NAMES", "PRECALL", "CALL", "POP_TOP", "RETURN_")


@instead_of(TensorVariable, "call_method")
def _call_method(theirs: Any, tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    _check_use(tensor, tx, name)
    if name == "requires_grad_" and tensor.source is None and traced_call(tx):
        node, flags = tensor.proxy.node, [*args, *kwargs.values()]
        is_set = all(flag.is_python_constant() and flag.as_python_constant() for flag in flags)
        is_activation = _lacks_gradient(example(node)) and tx.output.is_root_tracer()
        if is_set and is_activation and _is_idempotent(tx.f_code) and _NEEDED not in findings():
            node.meta[_LEFT_OUT] = True
            findings().add(_LEFT_OUT)
            return tensor
    return theirs(tensor, tx, name, args, kwargs)


@instead_of(TensorVariable, GETATTR)
def _attribute(theirs: Any, tensor: Any, tx: Any, name: str) -> Any:
    _check_use(tensor, tx, name)
    return theirs(tensor, tx, name)


def _check_use(tensor: Any, tx: Any, name: str) -> None:
    may_tell = name in _TELLING and traced_call(tx) and _lacks_gradient(example(tensor.proxy.node))
    if may_tell and _LEFT_OUT in findings() and _NEEDED not in findings():
        restart(_NEEDED)


def _lacks_gradient(value: Any) -> bool:
    return is_dense(value) and value.is_floating_point() and not value.requires_grad


def check_results(graph: GraphModule) -> None:
    """None may lack a gradient that it would have had."""
    reached: set[Node] = set()
    for node in graph.graph.nodes:
        follows = not reached.isdisjoint(node.all_input_nodes)
        if follows and node.op == "output":
            restart(_NEEDED)
        lacks = follows and any(map(_lacks_gradient, private.tree_leaves(example(node))))
        if lacks or _LEFT_OUT in node.meta:
            reached.add(node)


@functools.lru_cache(256)
def _is_idempotent(code: types.CodeType) -> bool:
    """Whether all that the hook does is to call `requires_grad_`."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    calls, methods = (sum(n.startswith(kinds) for n in names) for kinds in (("CALL",), _METHODS))
    is_simple = all(name.startswith(_HARMLESS) for name in names) and not code.co_freevars
    return is_simple and calls == methods and set(code.co_names) <= {"requires_grad_"}


_METHODS = ("LOAD_ATTR", "LOAD_METHOD")


@contextlib.contextmanager
def without_repeated_hooks(model: nn.Module) -> Iterator[None]:
    """A trainer that switches checkpointing on at each step adds the hook each time."""
    tables = (private.forward_hooks(module) for module in private.all_modules(model))
    hidden = [(hooks, dict(hooks), _repeats(hooks)) for hooks in tables if len(hooks) > 1]
    for hooks, _, repeats in hidden:
        for key in repeats:
            del hooks[key]
    try:
        yield
    finally:
        for hooks, before, repeats in hidden:
            present = {key: before[key] for key in repeats} | hooks
            order = [key for key in before | present if key in present] if repeats else []
            for key in order:
                hooks.pop(key, None)
                hooks[key] = present[key]


def _repeats(hooks: dict[int, Any]) -> list[int]:
    codes = {k: h.__code__ if type(h) is types.FunctionType else None for k, h in hooks.items()}
    pairs = itertools.pairwise(codes.items())
    return [key for (_, last), (key, own) in pairs if own and own is last and _is_idempotent(own)]
