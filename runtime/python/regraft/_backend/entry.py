"""Takes the calls of one model through Dynamo."""

import functools
import gc
import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule

from regraft._backend.compiler import Compiler
from regraft._backend.uncompiled import LeftByDynamo
from regraft._compat import private
from regraft._compat.literals import from_word
from regraft._distributed.placement import is_spread, unusual_strides
from regraft._fx.blocks import Unfit, outline
from regraft._model import modules
from regraft._model.copies import Ways
from regraft._model.generation import is_outdated
from regraft._support.errors import Error
from regraft._support.log import log
from regraft._tracing.dynamo import CALL_PREFIX, compile_apart, tracing
from regraft._tracing.input_gradients import check_results
from regraft._tracing.masks import check_masks
from regraft._tracing.overrides import ModelCall
from regraft._tracing.restarts import restart
from regraft._tracing.twins import NO_BLOCKS

_copies = itertools.count()


class Renewing(Protocol):
    """Each gives the model a new entry."""

    def renew(self, model: nn.Module, compiler: Compiler) -> None: ...
    def start_copy(self, model: nn.Module, original: Compiler) -> None: ...


class Entry:
    """It belongs to its model, and owns all that was compiled for it while its parameters were
    these."""

    def __init__(
        self,
        model: nn.Module,
        backend: Callable[..., Any],
        setup: Renewing | None = None,
        is_dynamic: bool = False,
    ) -> None:
        self.backend, self._setup, self._is_dynamic = backend, setup, is_dynamic
        self.compiled: list[Callable[..., Any]] = []
        self._compiler = backend if isinstance(backend, Compiler) else None
        options = self._compiler.planner.config.given.options() if self._compiler else {}
        self._input_dtype = from_word(word) if (word := options.get("param_dtype")) else None
        self._parameters = dict(modules.stored_parameters(model))  # so that no id is used again
        self._structure = _structure(model)
        self._whole: dict[int, torch.Tensor] | None = None
        """What an evaluated model has generated with, until it is called in another way."""
        self._called: set[int] = set()
        """The modules that were called directly since the structure was last compared."""
        frame = _own_copy(modules.call_plainly)
        self._call = compile_apart(frame, _weak_backend(weakref.ref(self)))
        weakref.finalize(self, private.forget_compilations, frame).atexit = False  # type: ignore[misc]

    def for_call(self, model: nn.Module) -> Callable[..., Any]:
        """What takes this call of the model."""
        assert self._setup is not None and self._compiler is not None
        changed = _structure(model) != self._structure
        self._called.clear()
        self._whole = None
        if private.is_transformed() or (changed and private.in_functional_call()):
            self._compiler.note_uncompiled("the model's call: it is one of torch.func's")
            return modules.call_plainly
        if changed:
            self._setup.renew(model, self._compiler)
        return modules.entry_of(model)  # type: ignore[no-any-return]

    @property
    def ways_to_gather(self) -> Ways | None:
        return None if self._compiler is None else self._compiler.planner.gather

    def note_direct_call(self, model: nn.Module, module: nn.Module) -> None:
        """Of one of its modules, as when a wrapper such as peft's has added parameters and then
        calls `forward`. The structure is compared once in each round of such calls."""
        assert self._compiler is not None
        self._whole = None
        if torch.is_grad_enabled():
            self._compiler.planner.expect_written_buffers(model)
        is_first = bool(self._structure) and self._structure[0][0] == id(module)
        if is_first or not self._called or id(module) in self._called:
            self.for_call(model)
        modules.entry_of(model)._called.add(id(module))

    @functools.cached_property
    def compiles_tokens(self) -> bool:
        """Whether `generate` calls the model as any other code does."""
        assert self._compiler is not None
        planner = self._compiler.planner
        is_alone = len(planner.batch_ranks) <= 1 and not any(
            map(is_spread, self._parameters.values())
        )
        return is_alone and bool(planner.config.given.options().get("compile_generation"))

    def gather_all(self, model: nn.Module) -> dict[int, torch.Tensor] | None:
        """The whole weights by their parameters' ids, if the budget has room for them."""
        assert self._compiler is not None
        whole, planner = self._whole, self._compiler.planner
        self.for_call(model)
        (entry := modules.entry_of(model))._require_values()
        if not planner.can_hold_whole():
            return None
        if is_outdated(model, whole := whole if entry is self else None):
            del whole
            with planner.step(model, ()):
                whole = modules.whole_weights(model)
        entry._whole = None if model.training else whole
        return whole

    def _require_values(self) -> None:
        with private.as_plain_tensors():
            meta = [name for name, parameter in self._parameters.items() if parameter.is_meta]
        if meta and self._compiler:
            raise Error(f"the parameter {meta[0]} is on the meta device: call regraft.load first")

    def start_copy(self, model: nn.Module, made: nn.Module) -> None:
        """If the model has changed, so has its copy."""
        assert self._setup is not None and self._compiler is not None
        self._setup.start_copy(made, self._compiler)
        if _structure(model) != self._structure:
            modules.entry_of(made)._structure = []

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        compiler = self._compiler
        if self._input_dtype is not None:
            args, kwargs = _cast_floats((args, kwargs), self._input_dtype)
        step = compiler.planner.step(model, (args, kwargs)) if compiler else nullcontext()
        self._require_values()
        # Only a graph can compute with the parts of split weights.
        if compiler and modules.is_generating(model) and not compiler.planner.layout().splits:
            with step:
                return modules.call_plainly(model, *args, **kwargs)
        modules.unproxy_forwards(model)
        traced, left = private.frames_traced(), LeftByDynamo()
        has_blocks = getattr(self.backend, "has_blocks", False)
        account = compiler.compiles if compiler else None
        if account is not None:
            account.call_count += 1
        call = ModelCall(model, (args, kwargs), self._is_dynamic, has_blocks, account)
        try:
            with step, tracing(call):
                return self._call(model, *args, **kwargs)
        except Exception:
            if left.frames():  # and the other ranks may not have
                private.retry_frames_given_up()
            raise
        finally:
            if private.frames_traced() != traced:
                for note in left.notes():
                    if compiler is not None:
                        compiler.note_uncompiled(note)
                gc.collect()  # tracing leaves cycles, through which the model would outlive `del`


def _structure(model: nn.Module) -> list[tuple[int, str, int, object, object]]:
    """All that the layout and the adopted modules depend on."""
    return [
        (
            id(module),
            key,
            id(p),
            private.placing_of(p) if isinstance(p, DTensor) else (p.shape, p.dtype),
            unusual_strides(p),
        )
        for module in private.all_modules(model)
        for key, p in private.own_parameters(module).items()
        if p is not None
    ]


def _cast_floats(arguments: Any, dtype: torch.dtype) -> Any:
    """A container that holds none stays the same object."""

    def differs(leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.dtype != dtype

    def keeps(part: object) -> bool:
        return not any(map(differs, private.tree_leaves(part)))

    return private.tree_map(lambda x: x.to(dtype) if differs(x) else x, arguments, is_leaf=keeps)


def _weak_backend(owner: weakref.ref[Entry]) -> Callable[..., Any]:
    """Dynamo keeps its backends and what they give for good, so it gets only weak references."""

    def regraft(graph: GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
        entry = owner()
        assert entry is not None
        entry.compiled.append(_compile_with_blocks(entry.backend, graph, inputs))
        compiled = weakref.proxy(entry.compiled[-1])
        return lambda *arguments: compiled(*arguments)

    return regraft


def _compile_with_blocks(
    backend: Callable[..., Any], graph: GraphModule, inputs: Sequence[object]
) -> Callable[..., Any]:
    check_results(graph)
    check_masks(graph)
    try:
        outlined, further = outline(graph, inputs)
        compiled = backend(outlined, [*inputs, *further])
    except Unfit as reason:
        log.info("its blocks are traced one by one: %s", reason)
        restart(NO_BLOCKS)
    return lambda *arguments: compiled(*arguments, *further)


def _own_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps what it learns on the code object, and one model's shapes are not another's."""
    code = function.__code__.replace(co_name=f"{CALL_PREFIX}{next(_copies)}")
    return types.FunctionType(code, function.__globals__)
