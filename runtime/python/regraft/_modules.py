"""Makes a model's modules hand out whole parameters while it runs, and shards at any other time.

Each module gets a subclass of the same name, with a property for each of its parameters. While
Dynamo traces, the property leaves a marker. In code that runs uncompiled it really gathers, once
for each call of the module. Outside forward and backward it gives the stored parameter, so that
`state_dict` never communicates and a write to `weight.data` is never lost. `parameters()` does
the same in forward.
"""

import contextlib
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from regraft import _private
from regraft._errors import Error
from regraft._export import save_pretrained
from regraft._placement import is_spread
from regraft._whole import whole

_NAMES = "_regraft_names"
_DTYPES = "_regraft_dtypes"
_GATHERED = "_regraft_gathered"
_ENTRY = "_regraft_entry"


class _Running(threading.local):
    depth = 0


_running = _Running()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """While this lasts, parameters are handed out whole on this thread."""
    _running.depth += 1
    try:
        yield
    finally:
        _running.depth -= 1


def original_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_regraft_original", type(module))


def is_adopted(module: nn.Module) -> bool:
    return _NAMES in vars(module)


def entry_of(model: nn.Module) -> Any:
    return vars(model).get(_ENTRY)


def call_plainly(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own call, hooks included. This is the frame that Dynamo starts from."""
    return getattr(original_class(model), _private.CALL_METHOD)(model, *args, **kwargs)


def adopt(model: nn.Module, entry: Callable[..., Any], dtypes: Mapping[str, torch.dtype]) -> None:
    """From now on a call of the model goes to `entry(model, *args, **kwargs)`. `dtypes` are those
    that parameters are handed out in, where that is not their own."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    # A batch norm takes narrow inputs, but only weights of its running statistics' dtype.
    norms = [m for m in model.modules() if "running_mean" in dict(m.named_buffers(recurse=False))]
    kept = {id(parameter) for norm in norms for parameter in norm.parameters(recurse=False)}
    by_id = {key: dtypes[name] for key, name in names.items() if name in dtypes and key not in kept}
    for module in model.modules():
        if module is not model and next(module.parameters(), None) is None:
            continue
        table = _private.own_parameters(module)
        own = {
            key: names[id(parameter)] for key, parameter in table.items() if parameter is not None
        }
        below = module.named_parameters(remove_duplicate=False) if by_id else ()
        casts = {path: by_id[id(parameter)] for path, parameter in below if id(parameter) in by_id}
        vars(module).update({_NAMES: own, _DTYPES: casts, _GATHERED: {}})
        base: Any = type(module)
        module.__class__ = _subclass(base, tuple(own), module is model)
    vars(model)[_ENTRY] = entry


@functools.cache
def _subclass(base: Any, keys: tuple[str, ...], is_root: bool) -> type[nn.Module]:
    members: dict[str, Any] = {key: _parameter_property(key) for key in keys}
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {
        "_regraft_original": base,
        "named_parameters": _named_parameters,
        "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),  # as slicing a container asks
        "__reduce_ex__": _refuse_copy,
    }
    if hasattr(base, "save_pretrained"):
        members["save_pretrained"] = _saving_whole(base.save_pretrained)
    if is_root or keys:
        members[_private.CALL_METHOD] = _call_root if is_root else _call_owner
    return type(base)(base.__name__, (base,), members)  # type: ignore[no-any-return]


def unproxy_forwards(model: nn.Module) -> None:
    """Dynamo fails on a `forward` that is bound to a weak proxy. This binds it as weakly."""
    for module in model.modules():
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


def _saving_whole(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return save_pretrained(original, model, *args, **kwargs)

    return save


@_private.never_a_frame
def _named_parameters(module: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
    compiling = torch.compiler.is_dynamo_compiling()
    for name, parameter in module._regraft_original.named_parameters(module, *args, **kwargs):
        if compiling or _running.depth > 0:
            prefix = args[0] if args else kwargs.get("prefix", "")
            dtype = module._regraft_dtypes.get(name[len(prefix) + bool(prefix) :])
            yield name, (whole if compiling else _gather)(parameter, name, dtype)
        else:
            yield name, parameter


def stored_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """The model's own parameter objects, also while it runs."""
    return original_class(model).named_parameters(model)


def _parameter_property(key: str) -> property:
    @_private.never_a_frame
    def get(module: Any) -> Any:
        parameter = _private.own_parameters(module).get(key)
        if parameter is None:
            return module.__getattr__(key)
        if key in module._regraft_gathered:
            return module._regraft_gathered[key]
        if torch.compiler.is_dynamo_compiling():
            return whole(parameter, module._regraft_names[key], module._regraft_dtypes.get(key))
        if _running.depth > 0 or _private.in_backward():
            return _gather(parameter, module._regraft_names[key], module._regraft_dtypes.get(key))
        return parameter

    return property(get)


@torch.compiler.disable
def _gather(parameter: torch.Tensor, name: str, dtype: torch.dtype | None) -> Any:
    return whole(parameter, name, dtype)


@_private.never_a_frame
def _call_root(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return call_plainly(model, *args, **kwargs)
    with running():
        return entry_of(model)(model, *args, **kwargs)


@_private.never_a_frame
def _call_owner(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = getattr(module._regraft_original, _private.CALL_METHOD)
    if torch.compiler.is_dynamo_compiling() or module._regraft_gathered:
        return call(module, *args, **kwargs)
    # Gathering now, not at each access, keeps the ranks in step in loops that depend on the data.
    versions = _gather_own(module)
    _running.depth += 1
    try:
        result = call(module, *args, **kwargs)
        _forbid_writes(module, versions)
        return result
    finally:
        _running.depth -= 1
        module._regraft_gathered.clear()


@torch.compiler.disable
def _gather_own(module: nn.Module) -> dict[str, int]:
    """Returns the version of each gathered copy."""
    table, names = _private.own_parameters(module), vars(module)[_NAMES]
    own = {key: parameter for key in names if (parameter := table.get(key)) is not None}
    dtypes = vars(module)[_DTYPES]
    gathered = {
        key: whole(parameter, names[key], dtypes.get(key)) for key, parameter in own.items()
    }
    vars(module)[_GATHERED].update(gathered)
    return {
        key: _private.version(tensor)
        for key, tensor in gathered.items()
        if is_copy(tensor, own[key]) and not tensor.is_inference()
    }


@torch.compiler.disable
def _forbid_writes(module: nn.Module, versions: dict[str, int]) -> None:
    for key, before in versions.items():
        if _private.version(vars(module)[_GATHERED][key]) != before:
            raise written_in_forward(
                vars(module)[_NAMES][key], _private.own_parameters(module)[key]
            )


def is_copy(handed_out: torch.Tensor, parameter: torch.Tensor) -> bool:
    return is_spread(parameter) or handed_out.dtype != parameter.dtype


def written_in_forward(name: str, parameter: Any) -> Error:
    kind, remedy = (
        ("sharded", "replicated") if is_spread(parameter) else ("cast", "in its own dtype")
    )
    return Error(
        f"forward writes the {kind} parameter {name}, and the write would be lost: "
        f"keep it {remedy}, or change it between steps"
    )


def _refuse_copy(module: nn.Module, protocol: object) -> Any:
    raise Error(
        f"a compiled {type(module).__name__} cannot be copied or pickled: "
        "copy the model before regraft.compile, or save its state_dict"
    )
