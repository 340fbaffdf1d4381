"""Spares Dynamo the blocks that repeat one which it has traced.

A traced call is a prototype if all it did was compute tensors. A later call is its twin if it has
arguments of the same types, if nothing has been changed in between, and if the two blocks differ in
nothing that the prototype has read. Dynamo's guards watch the prototype, and one of ours the twin.
"""

import itertools
import operator
import re
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import LocalSource
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    IteratorVariable,
    LazyVariableTracker,
    ListVariable,
    TensorVariable,
    TupleVariable,
    UnspecializedNNModuleVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import AttributeMutationNew, MutationType, ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import ChainedSource, TracingContext
from torch.fx import GraphModule, Node

from regraft._compat import private
from regraft._compat.modes import Modes
from regraft._fx.blocks import BLOCK, BlockCall, Twin, twin
from regraft._fx.description import type_text
from regraft._fx.nodes import example, is_dense
from regraft._tracing.likeness import STRUCTURE, Comparison, repeated_blocks
from regraft._tracing.overrides import install_check, instead_of, traced_call
from regraft._tracing.restarts import findings

NO_BLOCKS = "a block cannot be traced apart"
_FEWEST_NODES = 20
"""A smaller block is traced sooner where it stands."""

_clock = itertools.count(1)


class _Unlike(Exception):
    """An argument or a result cannot be compared."""


@dataclass
class _Prototype:
    call: BlockCall
    module: Any
    form: object
    arguments: list[Any]
    fresh: set[Node]
    """Those of its arguments that it can have reached in no other way."""
    inputs: dict[int, Node]
    """The graph's inputs that it uses, by the id of the tensor."""
    read: set[str]
    result: Any
    examples: list[torch.Tensor]


class _Frame:
    """What is known while one frame is traced."""

    def __init__(self, output: Any, model: nn.Module) -> None:
        self._output = weakref.proxy(output)
        self.paths = {id(block): path for path, block in repeated_blocks(model)}
        self.sources: defaultdict[int, set[str]] = defaultdict(set)
        """Of each module and tensor, the ways by which Dynamo has come to it."""
        self._prototypes: list[_Prototype] = []
        self._changed: set[str] = set()
        self._last_change: Node | None = None
        self._changed_at = 0
        self.entered: int | None = None
        """When the block that is being traced was called."""
        self._is_pure = True

    def note_change(self, item: Any) -> None:
        """A block may change what it has made itself. Between blocks a loop advances its iterator,
        and fills containers that no block can reach but as an argument."""
        born = getattr(item.mutation_type, "born", 0)
        if self.entered is not None:
            is_unseen = born > self.entered
        else:
            is_container = type(item) in (ConstDictVariable, ListVariable)
            is_unseen = isinstance(item, IteratorVariable) or (
                is_container and born > self._changed_at
            )
        if is_unseen:
            return
        self._is_pure, self._last_change, self._changed_at = False, self._last_node(), next(_clock)
        self._prototypes.clear()
        if isinstance(item.source, ChainedSource | LocalSource):  # others need have no name
            self._changed.add(item.source.name)

    def _last_node(self) -> Any:
        return next(iter(reversed(self._output.root_tracer.graph.nodes)), None)

    def trace(self, theirs: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        start, modes, effects = self._last_node(), Modes.now(), self._other_effects()
        self.entered, self._is_pure = next(_clock), True
        try:
            result = theirs(module, tx, list(args), dict(kwargs))
        finally:
            self.entered = None
        later = itertools.takewhile(lambda n: n is not start, reversed(tx.output.graph.nodes))
        span = [node for node in later if node.op != "placeholder"][::-1]
        if (
            _size(span, tx) >= _FEWEST_NODES
            and Modes.now() == modes
            and all(map(_can_repeat, span))
        ):
            call = BlockCall(self.paths[id(module.value)], modes)
            for node in span:
                node.meta[BLOCK] = call
            if self._is_pure and self._other_effects() == effects:
                self._remember(call, module, (args, kwargs), span, result)
        return result

    def _other_effects(self) -> tuple[int, int]:
        return len(self._output.root_tx.debug_locals), len(self._output.side_effects.tensor_hooks)

    def _remember(
        self, call: BlockCall, module: Any, given: Any, span: list[Node], result: Any
    ) -> None:
        arguments: list[Any] = []
        try:
            form = _form(given, arguments)
            outline = _outline(result, span, arguments, call.results)
        except _Unlike:
            return
        guards = [guard for guard in self._output.guards if module.source.name in guard.name]
        own = {name for each in module.value.modules() for name in self.sources[id(each)]}
        if any(guard.create_fn_name() == "ID_MATCH" and guard.name in own for guard in guards):
            return
        read = {word for guard in guards for word in re.findall(r"\w+", guard.name)}
        nodes = (argument.proxy.node for argument in arguments)
        since = self._last_change
        fresh = {n for n in nodes if n.op != "placeholder" and (since is None or n > since)}
        taken = {n for node in span for n in node.all_input_nodes if n.op == "placeholder"}
        inputs = {id(node.meta["grapharg"].example): node for node in taken}
        with self._output.fake_mode:
            examples = [example(node).clone() for node in call.results]
        if all(map(_same_strides, examples, map(example, call.results))):
            read.add(STRUCTURE)
            made = _Prototype(call, module, form, arguments, fresh, inputs, read, outline, examples)
            self._prototypes.append(made)

    def repeat(self, module: Any, tx: Any, given: Any) -> Any:
        """The result, if the call is a twin."""
        arguments: list[Any] = []
        try:
            form, modes = _form(given, arguments), Modes.now()
        except _Unlike:
            return None
        for prototype in reversed(self._prototypes):
            if (prototype.form, prototype.call.modes) != (form, modes):
                continue
            pairs = [(a.proxy.node, b.proxy.node) for a, b in zip(prototype.arguments, arguments)]  # noqa: B905
            comparison = Comparison(prototype.module.value, module.value)
            if all(a is b or a in prototype.fresh for a, b in pairs) and self._is_twin(
                prototype, module, comparison
            ):
                return self._add_twin(prototype, module, comparison, tx, arguments)
        return None

    def _is_twin(self, prototype: _Prototype, module: Any, comparison: Comparison) -> bool:
        homes = prototype.module.source.name, module.source.name
        if prototype.module.value is module.value or comparison.differences & prototype.read:
            return False
        if any(home in changed for home in homes for changed in self._changed):
            return False
        tensors = [*(own for own, _ in comparison.parameters), *(b for b, _ in comparison.buffers)]
        shared = {id(own) for own, other in comparison.parameters if own is other}
        owned: list[tuple[object, str]] = [(t, homes[0]) for t in tensors if id(t) not in shared]
        owned += [each for pair in comparison.modules for each in zip(pair, homes, strict=True)]
        return len({*map(id, tensors)}) == len(tensors) and all(
            home in source for value, home in owned for source in self.sources[id(value)]
        )

    def _add_twin(
        self, prototype: _Prototype, module: Any, comparison: Comparison, tx: Any, arguments: Any
    ) -> Any:
        _guard(prototype.module, module, comparison)
        given, own = [argument.proxy.node for argument in prototype.arguments], list(arguments)
        for buffer, way in comparison.buffers:
            if id(buffer) in prototype.inputs:
                given.append(prototype.inputs[id(buffer)])
                own.append(_attribute(tx, module, way))
        made = tx.output.create_proxy("call_function", twin, tuple(v.as_proxy() for v in own), {})
        parameters = {id(first): second for first, second in comparison.parameters}
        made.node.meta[BLOCK] = Twin(
            self.paths[id(module.value)], prototype.call, given, parameters
        )
        results = []
        for position, like in enumerate(prototype.examples):
            item = tx.output.create_proxy("call_function", operator.getitem, (made, position), {})
            with tx.output.fake_mode:
                results.append(wrap_fx_proxy(tx, item, example_value=like.clone()))
        return prototype.result(arguments, results)


def _size(span: list[Node], tx: Any) -> int:
    """With the nodes of nested graphs, as a block may be one checkpoint."""
    held = (tx.output.nn_modules.get(node.target) for node in span if node.op == "get_attr")
    return len(span) + sum(len(body.graph.nodes) for body in held if isinstance(body, GraphModule))


def _can_repeat(node: Node) -> bool:
    """Each call would need symbols of its own for numbers that the data decides."""
    values = private.tree_leaves([example(node), *map(example, node.all_input_nodes)])
    inputs = (example(n) for n in node.all_input_nodes if n.op == "placeholder")
    return not any(map(private.depends_on_data, values)) and not any(
        is_dense(t) and not t.is_inference() and private.version(t) > 0 for t in inputs
    )


def _same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    return str(first.stride()) == str(second.stride())


def _form(given: Any, tensors: list[Any]) -> object:
    """It is equal for arguments that are traced alike. Their tensors are added to the list."""
    given = given.unwrap() if issubclass(type(given), LazyVariableTracker) else given
    kind: Any = type(given)
    if kind in (list, tuple, ListVariable, TupleVariable):
        items = given if kind in (list, tuple) else given.items
        return kind in (list, ListVariable), *(_form(item, tensors) for item in items)
    if kind is dict:
        return {key: _form(item, tensors) for key, item in given.items()}, *given
    if kind is ConstDictVariable:
        return [_form([key.vt, item], tensors) for key, item in given.items.items()]
    if kind is TensorVariable and is_dense(value := example(given.proxy.node)):
        nodes = [tensor.proxy.node for tensor in tensors]
        if given.proxy.node in nodes:
            return nodes.index(given.proxy.node)
        tensors.append(given)
        return type_text(value)
    if kind is ConstantVariable:
        return type_text(given.value), repr(given.value)
    if kind is SymNodeVariable:
        return type_text(given.sym_num)
    if kind is UserDefinedObjectVariable or given.source is not None:
        return _Same(given)
    raise _Unlike


class _Same:
    def __init__(self, variable: object) -> None:
        self._variable = variable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._variable is self._variable

    __hash__ = None  # type: ignore[assignment]


def _outline(result: Any, span: list[Node], arguments: list[Any], results: list[Node]) -> Any:
    """What builds a twin's result from its arguments and its new tensors. The prototype's new
    tensors are added to `results`."""
    result = result.realize()
    if type(result) in (ListVariable, TupleVariable) and result.source is None:
        kind, parts = type(result), [_outline(i, span, arguments, results) for i in result.items]
        return lambda *own: kind([part(*own) for part in parts], mutation_type=ValueMutationNew())
    if type(result) is ConstantVariable and result.source is None:
        return lambda *_: result
    if type(result) is not TensorVariable:
        raise _Unlike
    node, given = result.proxy.node, [argument.proxy.node for argument in arguments]
    if node in given:
        return lambda own, _: own[given.index(node)]
    if node not in span or not is_dense(example(node)):
        raise _Unlike
    if node not in results:
        results.append(node)
    return lambda _, made: made[results.index(node)]


def _attribute(tx: Any, owner: Any, way: tuple[str, ...]) -> Any:
    for name in way:
        owner = VariableTracker.build(tx, getattr).call_function(
            tx, [owner, ConstantVariable.create(name)], {}
        )
    return owner


def _guard(prototype: Any, module: Any, comparison: Comparison) -> None:
    first, second = weakref.ref(prototype.value), weakref.ref(module.value)
    unread = comparison.differences
    parameters = [(weakref.ref(own), weakref.ref(other)) for own, other in comparison.parameters]

    def still_repeats(given: nn.Module) -> bool:
        if given is not second() or (traced := first()) is None:
            return False
        now = Comparison(traced, given)
        then = [(id(own()), id(other())) for own, other in parameters]
        return now.differences <= unread and then == [(id(a), id(b)) for a, b in now.parameters]

    install_check(prototype.source, lambda given: given is first(), "is the block that was traced")
    install_check(module.source, still_repeats, "repeats the block that was traced")


def _frame(tx: Any = None) -> _Frame | None:
    """That of the trace which is under way. Only with `tx` is it made."""
    if (context := TracingContext.try_get()) is None:
        return None
    if tx is not None and not hasattr(context, "regraft_frame"):
        call = traced_call(tx)
        wanted = call is not None and call.has_blocks and NO_BLOCKS not in findings()
        context.regraft_frame = _Frame(tx.output, call.model) if wanted else None  # type: ignore[attr-defined, union-attr]
    return getattr(context, "regraft_frame", None)


@instead_of(UnspecializedNNModuleVariable, "call_function")
def _call_module(theirs: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    frame = _frame(tx)
    is_block = frame is not None and frame.entered is None and id(module.value) in frame.paths
    if frame is None or not is_block or module.source is None or not tx.output.is_root_tracer():
        return theirs(module, tx, args, kwargs)
    result = frame.repeat(module, tx, (args, kwargs))
    return frame.trace(theirs, module, tx, args, kwargs) if result is None else result


@instead_of(VariableBuilder, "__call__")
def _note_source(theirs: Any, builder: Any, value: Any) -> Any:
    if issubclass(type(value), nn.Module | torch.Tensor) and (frame := _frame(builder.tx)):
        frame.sources[id(value)].add(builder.source.name)
    return theirs(builder, value)


@instead_of(MutationType, "__init__")
def _note_birth(theirs: Any, mutation_type: Any, *args: Any) -> None:
    theirs(mutation_type, *args)
    if isinstance(mutation_type, ValueMutationNew | AttributeMutationNew):
        mutation_type.born = next(_clock)  # type: ignore[union-attr]


@instead_of(SideEffects, "check_allowed_side_effect")
def _note_change(theirs: Any, effects: Any, item: Any) -> Any:
    if frame := _frame(effects.output_graph_weakref().root_tx):
        frame.note_change(item)
    return theirs(effects, item)
