"""Takes the calls of one model through Dynamo."""

import gc
import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule

from regraft import _modules, _private
from regraft._compiler import Compiler
from regraft._errors import Error
from regraft._literals import from_word
from regraft._uncompiled import LeftByDynamo

_COMPILATIONS_PER_MODULE = 8

_copies = itertools.count()


class Entry:
    """It belongs to its model, and owns all that was compiled for it."""

    def __init__(self, model: nn.Module, backend: Callable[..., Any], spread: bool = False) -> None:
        self.backend = backend
        self.compiled: list[Callable[..., Any]] = []
        self._compiler = backend if isinstance(backend, Compiler) else None
        self._spread = spread
        options = self._compiler.planner.rulebook.given.options() if self._compiler else {}
        self._input_dtype = from_word(word) if (word := options.get("param_dtype")) else None
        # Each module of a class compiles that class's code anew, as its parameters are its own.
        self._limit = _COMPILATIONS_PER_MODULE * len(list(model.modules()))
        frame = _own_copy(_modules.call_plainly)
        self._call = _private.compile_apart(frame, _weak_backend(weakref.ref(self)), self._limit)
        weakref.finalize(self, _private.forget_compilations, frame).atexit = False  # type: ignore[misc]

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        compiler = self._compiler
        if self._input_dtype is not None:
            args, kwargs = _cast_floats((args, kwargs), self._input_dtype)
        step = compiler.planner.step(model, (args, kwargs)) if compiler else nullcontext()
        for name, parameter in _modules.stored_parameters(model) if compiler else ():
            if self._spread and not isinstance(parameter, DTensor):
                raise Error(f"the parameter {name} was added after regraft.compile")
            if parameter.is_meta:
                raise Error(f"the parameter {name} is on the meta device: call regraft.load first")
        _modules.unproxy_forwards(model)
        traced, left = _private.frames_traced(), LeftByDynamo()
        try:
            with step, _private.dynamo_settings(self._limit):
                return self._call(model, *args, **kwargs)
        except Exception:
            if left.frames():  # and the other ranks may not have
                _private.retry_frames_given_up()
            raise
        finally:
            if _private.frames_traced() != traced:
                for note in left.notes():
                    if compiler is not None:
                        compiler.note_uncompiled(note)
                gc.collect()  # tracing leaves cycles, through which the model would outlive `del`


def _cast_floats(arguments: Any, dtype: torch.dtype) -> Any:
    """A container that holds none stays the same object."""

    def differs(leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.dtype != dtype

    def keeps(part: object) -> bool:
        return not any(map(differs, _private.tree_leaves(part)))

    return _private.tree_map(lambda x: x.to(dtype) if differs(x) else x, arguments, is_leaf=keeps)


def _weak_backend(owner: weakref.ref[Entry]) -> Callable[..., Any]:
    """Dynamo keeps its backends and what they give for good, so it gets only weak references."""

    def regraft(graph: GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
        entry = owner()
        assert entry is not None
        entry.compiled.append(entry.backend(graph, inputs))
        compiled = weakref.proxy(entry.compiled[-1])
        return lambda *arguments: compiled(*arguments)

    return regraft


def _own_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps what it learns on the code object, and one model's shapes are not another's."""
    code = function.__code__.replace(co_name=f"call_{next(_copies)}")
    return types.FunctionType(code, function.__globals__)
