"""Makes a model's modules hand out whole parameters while it runs, and shards at any other time.

Each module gets a subclass of the same name, with a property for each of its parameters. While
Dynamo traces, the property leaves a marker. In code that runs uncompiled it really gathers, once
for each call of the module. Outside forward and backward it gives the stored parameter, so that
`state_dict` never communicates. `parameters()` does the same in forward.
"""

import contextlib
import copy
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from regraft._compat import private
from regraft._distributed.buffers import has_running_statistics
from regraft._distributed.placement import laid_out, local_part, note_strides, unusual_strides
from regraft._distributed.unshard import unsharded
from regraft._model import wrappers
from regraft._model.copies import Copy, stored_for
from regraft._model.replaced import successor
from regraft._model.sharded import ShardedTensor
from regraft._support.errors import Error
from regraft._tracing.overrides import is_own_trace

Overrides = Callable[[Any], dict[str, Any]]
"""Gives further methods for the subclass of a module's class."""

_NAMES = "_regraft_names"
_FORMS = "_regraft_forms"
_COPIES = "_regraft_copies"
_ENTRY = "_regraft_entry"
_ROOT = "_regraft_root"


class _Running(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.copies: dict[int, Copy] = {}
        """Of the modules that are being called, by the id of the parameter."""
        self.root: Callable[[], nn.Module | None] = lambda: None
        """The model of the innermost call."""
        self.generating: nn.Module | None = None
        self.whole: dict[int, torch.Tensor] | None = None
        """That model's weights by their parameters' ids, if they are gathered for all tokens."""


_running = _Running()


@contextlib.contextmanager
def running(model: nn.Module) -> Iterator[None]:
    """While this lasts, parameters are handed out whole on this thread."""
    _running.depth += 1
    outer, _running.root = _running.root, weakref.ref(model)
    try:
        yield
    finally:
        _running.depth -= 1
        _running.root = outer


@contextlib.contextmanager
def generating(model: nn.Module, whole: dict[int, torch.Tensor] | None) -> Iterator[None]:
    outer = _running.generating, _running.whole
    _running.generating, _running.whole = model, whole
    try:
        with contextlib.nullcontext() if whole is None else running(model):
            yield
    finally:
        _running.generating, _running.whole = outer


def is_generating(model: nn.Module) -> bool:
    return _running.generating is model


def has_whole_weights(module: nn.Module) -> bool:
    """Whether it is a part of the model that is generating with them."""
    return _running.whole is not None and root_of(module) is _running.generating


def whole_weights(model: nn.Module) -> dict[int, torch.Tensor]:
    """As forward is handed them, but plain, and outside autograd."""
    whole = {}
    for name, parameter in stored_parameters(model):
        dtype, _ = vars(model)[_FORMS].get(name, (None, None))
        made = _copy(parameter, name, dtype, model)
        whole[id(parameter)] = parameter if made is None else made.unsharded.detach()
    return whole


def root_of(module: nn.Module) -> nn.Module | None:
    return vars(module)[_ROOT]() if _ROOT in vars(module) else None


def original_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_regraft_original", type(module))


def is_adopted(module: nn.Module) -> bool:
    return _NAMES in vars(module)


def entry_of(model: nn.Module) -> Any:
    return vars(model).get(_ENTRY)


def call_plainly(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own call, hooks included. This is the frame that Dynamo starts from."""
    return getattr(original_class(model), private.CALL_METHOD)(model, *args, **kwargs)


def adopt(
    model: nn.Module,
    entry: Callable[..., Any],
    dtypes: Mapping[str, torch.dtype],
    overrides: Overrides,
) -> None:
    """From now on a call of the model goes to `entry(model, *args, **kwargs)`. `dtypes` are those
    that parameters are handed out in, where that is not their own."""
    _watch_wrappers()
    names = {id(parameter): name for name, parameter in stored_parameters(model)}
    # A batch norm takes narrow inputs, but only weights of its running statistics' dtype.
    norms = filter(has_running_statistics, model.modules())
    kept = {id(p) for norm in norms for p in private.own_parameters(norm).values()}
    forms = {
        id(p): (None if id(p) in kept else dtypes.get(name), unusual_strides(p))
        for name, p in stored_parameters(model)
    }
    by_id = {key: form for key, form in forms.items() if form != (None, None)}
    for module in model.modules():
        if module is not model and next(stored_parameters(module), None) is None:
            continue
        table = private.own_parameters(module)
        own = {
            key: names[id(parameter)] for key, parameter in table.items() if parameter is not None
        }
        below = nn.Module.named_parameters(module, remove_duplicate=False) if by_id else ()
        special = {
            path: by_id[id(parameter)] for path, parameter in below if id(parameter) in by_id
        }
        vars(module).pop(_ENTRY, None)
        vars(module).update({_NAMES: own, _FORMS: special, _COPIES: {}, _ROOT: weakref.ref(model)})
        # Another library's subclass of ours stays, as it may look for its own base.
        base: Any = original_class(module)
        if type(module) is base or _is_our_class(type(module)):
            module.__class__ = _subclass(base, tuple(own), module is model, overrides)
    vars(model)[_ENTRY] = entry


def _is_our_class(kind: type) -> bool:
    return "_regraft_original" in vars(kind)


@functools.cache
def _subclass(
    base: Any, keys: tuple[str, ...], is_root: bool, overrides: Overrides
) -> type[nn.Module]:
    members: dict[str, Any] = {key: _parameter_property(key) for key in keys}
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {
        "_regraft_original": base,
        "named_parameters": _named_parameters,
        "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),  # as slicing a container asks
        "__reduce_ex__": _reduce,
        "__deepcopy__": _deepcopy,
    }
    members |= overrides(base)
    if is_root or keys:
        members[private.CALL_METHOD] = _call_root if is_root else _call_owner
    bases = (_Base,) if base is nn.Module else (base, _Base)
    return type(base)(base.__name__, bases, members)  # type: ignore[no-any-return]


@private.never_compiled
def _convert(module: nn.Module, change: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch would swap each DTensor for a new object, which it cannot once Dynamo has seen it."""
    table = private.own_parameters(module)
    sharded: dict[str, Any] = {key: p for key, p in table.items() if isinstance(p, ShardedTensor)}
    with torch.no_grad():
        for parameter in sharded.values():
            if parameter.dim() > 3:  # which a memory format applies to
                like = local_part(parameter).new_empty(parameter.shape)
                note_strides(parameter, change(laid_out(like, unusual_strides(parameter))))
            gradient, parameter.grad = parameter.grad, None
            parameter.data = change(parameter)
            parameter.grad = None if gradient is None else change(gradient)
    table.update(dict.fromkeys(sharded))
    try:
        return getattr(super(_Base, module), private.APPLY_METHOD)(change, *args, **kwargs)
    finally:
        table.update(sharded)


@torch.compiler.disable
def _register(module: nn.Module, name: str, param: Any) -> None:
    """Forward may tie a weight to the copy that it was handed."""
    super(_Base, module).register_parameter(name, successor(stored_for(param)))


_Base: Any = type(
    "Module", (nn.Module,), {private.APPLY_METHOD: _convert, "register_parameter": _register}
)
"""It comes last before `nn.Module`, so that a class's own conversion sees all its parameters."""


def unproxy_forwards(model: nn.Module) -> None:
    """Dynamo fails on a `forward` that is bound to a weak proxy. This binds it as weakly."""
    for module in private.all_modules(model):
        patched = vars(module).get("forward")
        if isinstance(patched, types.MethodType) and type(patched.__self__) in weakref.ProxyTypes:
            owner = patched.__self__.__repr__.__self__  # type: ignore[attr-defined]
            vars(module)["forward"] = _weakly_bound(patched, weakref.ref(owner))


def _weakly_bound(method: types.MethodType, owner: weakref.ref[Any]) -> Callable[..., Any]:
    function = method.__func__

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(owner(), *args, **kwargs)

    forward.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    return forward


_check_caller = private.never_compiled(wrappers.refuse_caller)


@functools.cache
def _watch_wrappers() -> None:
    @private.never_compiled
    def check(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        is_wrapped = isinstance(parent, wrappers.WRAPPERS) and child is not None
        if is_wrapped and any(map(is_adopted, child.modules())):  # type: ignore[union-attr]
            wrappers.refuse_wrapper(parent)

    nn.modules.module.register_module_module_registration_hook(check)


@private.never_a_frame
def _named_parameters(module: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
    compiling = torch.compiler.is_dynamo_compiling()
    if not compiling and _running.depth == 0:
        _check_caller()
    for name, parameter in module._regraft_original.named_parameters(module, *args, **kwargs):
        if compiling or _running.depth > 0:
            prefix = args[0] if args else kwargs.get("prefix", "")
            dtype, strides = module._regraft_forms.get(
                name[len(prefix) + bool(prefix) :], (None, None)
            )
            yield (
                name,
                unsharded(parameter, name, dtype, strides)
                if compiling
                else hand_out(parameter, name, dtype, module),
            )
        else:
            yield name, parameter


stored_parameters = private.named_parameters
"""A model's own parameter objects, also while it runs."""


def _parameter_property(key: str) -> property:
    @private.never_a_frame
    def get(module: Any) -> Any:
        parameter = private.own_parameters(module).get(key)
        if parameter is None:
            return vars(module)[key] if key in vars(module) else module.__getattr__(key)
        name = module._regraft_names[key]
        dtype, strides = module._regraft_forms.get(key, (None, None))
        if torch.compiler.is_dynamo_compiling():
            if key in module._regraft_copies:
                return unsharded(module._regraft_copies[key].unsharded, name, None, strides)
            return unsharded(parameter, name, dtype, strides)
        if _running.whole is not None and id(parameter) in _running.whole:
            return _running.whole[id(parameter)]
        if _running.depth > 0 or private.in_backward():
            return hand_out(parameter, name, dtype, module)
        return parameter

    def put(module: nn.Module, value: object) -> None:
        """What is no longer a parameter, as after pruning."""
        vars(module)[key] = value

    return property(get, put, lambda module: vars(module).pop(key))


@torch.compiler.disable
def hand_out(
    parameter: torch.Tensor, name: str, dtype: torch.dtype | None, owner: nn.Module | None = None
) -> Any:
    """What uncompiled code gets for a parameter, or for the copy of one that a graph was given."""
    if _running.whole is not None and id(parameter) in _running.whole:
        return _running.whole[id(parameter)]
    held = _running.copies.get(id(parameter))
    held = held or next((c for c in _running.copies.values() if c.unsharded is parameter), None)
    held = held or _copy(parameter, name, dtype, owner)
    return parameter if held is None else held.hand_out()


def _copy(
    parameter: torch.Tensor, name: str, dtype: torch.dtype | None, owner: nn.Module | None
) -> Copy | None:
    if not isinstance(parameter, ShardedTensor) and dtype in (None, parameter.dtype):
        return None
    root = (_running.root if owner is None else vars(owner).get(_ROOT, _running.root))()
    ways = getattr(None if root is None else entry_of(root), "ways_to_gather", None)
    with torch.enable_grad():  # which forward may turn on
        return Copy(parameter, getattr(parameter, "regraft_name", None) or name, dtype, ways)


@private.never_a_frame
def _call_root(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() and is_own_trace():
        return call_plainly(model, *args, **kwargs)
    return _enter(model, *args, **kwargs)


@torch.compiler.disable
def _enter(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise Error(
            "a compiled model cannot be exported or traced: do that with a plain one, into which "
            "you load its state_dict"
        )
    if has_whole_weights(model):
        return call_plainly(model, *args, **kwargs)
    entry = entry_of(model).for_call(model)
    with running(model):
        return entry(model, *args, **kwargs)


@private.never_a_frame
def _call_owner(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = getattr(module._regraft_original, private.CALL_METHOD)
    if torch.compiler.is_dynamo_compiling() or module._regraft_copies or has_whole_weights(module):
        return call(module, *args, **kwargs)
    # Gathering now, not at each access, keeps the ranks in step in loops that depend on the data.
    held = _gather_own(module)
    _running.depth += 1
    try:
        return call(module, *args, **kwargs)
    finally:
        _running.depth -= 1
        _running.copies = held
        module._regraft_copies.clear()


@torch.compiler.disable
def _gather_own(module: nn.Module) -> dict[int, Copy]:
    """Gives the copies that were held before."""
    held, own = _running.copies, vars(module)
    if _running.depth == 0 and (root := own[_ROOT]()) is not None and entry_of(root) is not None:
        entry_of(root).note_direct_call(root, module)
    table, copies = private.own_parameters(module), dict[str, Copy]()
    for key, name in own[_NAMES].items():
        if (parameter := table.get(key)) is not None:
            dtype, _ = own[_FORMS].get(key, (None, None))
            made = held.get(id(parameter)) or _copy(parameter, name, dtype, module)
            copies |= {key: made} if made else {}
    own[_COPIES].update(copies)
    _running.copies = held | {id(made.stored): made for made in copies.values()}
    return held


def _plain_state(module: nn.Module) -> dict[str, Any]:
    state: Any = module.__getstate__()
    return {key: value for key, value in state.items() if not key.startswith("_regraft_")}


def _reduce(module: nn.Module, protocol: object) -> Any:
    """A pickle holds the plain model."""
    return object.__new__, (original_class(module),), _plain_state(module)


@private.never_compiled
def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A compiled model's copy is compiled alike. Nothing communicates."""
    made = memo[id(module)] = object.__new__(original_class(module))
    made.__setstate__(copy.deepcopy(_plain_state(module), memo))
    if entry_of(module) is not None:
        entry_of(module).start_copy(module, made)
    return made
