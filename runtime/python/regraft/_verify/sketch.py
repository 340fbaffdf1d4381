"""A graph under construction, whose calls are run as they are added.

That gives each its type, and weeds out arguments that it rejects. The leaves are constants, so the
text is a whole counterexample.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from regraft._cli.run_inputs import with_strides
from regraft._compat.literals import from_word
from regraft._compat.private import tree_leaves
from regraft._compat.signatures import call_operator, find_operator
from regraft._engine import Module, Rules
from regraft._fx.writer import Call, GraphWriter, Source, Types
from regraft._ir.terms import TensorType, Value, Word
from regraft._runtime import CommContext, Program
from regraft._support.errors import NoKernel, Unsupported, first_line
from regraft._verify.compare import REPLAYS, disturbed
from regraft._verify.contracts import required_shape
from regraft._verify.gradients import LEARNED
from regraft._verify.operands import MOST_ELEMENTS, Drawn, Undrawable
from regraft._verify.outline import Signature

GRAPH = "example"

Leaves = Literal["constants", "learned constants", "inputs"]
"""What stands for the tensors that a pattern leaves open. The last two take gradients."""


@dataclass(frozen=True, eq=False)
class Held:
    """A value of the graph with its content, and all the results of its node."""

    value: Value
    content: Any
    siblings: list["Held"]


def copy_of(writer: GraphWriter, value: Value, stem: str) -> Value:
    """A rule would be refused at an output itself, if that came to share an input's storage."""
    assert isinstance(value.type, TensorType)
    copy = Call("aten.clone", [value], {"memory_format": Word("contiguous_format")})
    return writer.add(copy, stem, [dataclasses.replace(value.type, strides=None)])[0]


def for_kernel(arguments: list[Any]) -> list[Any]:
    """As a kernel takes them."""
    return [_each(argument, lambda leaf: _content(leaf, {})) for argument in arguments]


class Sketch:
    """An argument is a literal term, a `Held`, a `Drawn` tensor or a list of these."""

    def __init__(self, rules: Rules, leaves: Leaves) -> None:
        self._rules, self._kind_of_leaves = rules, leaves
        self._writer, self._types = GraphWriter(GRAPH), Types()
        self._leaves: dict[Drawn, Held] = {}
        self._returned: list[Value] = []
        self._outputs: list[Held] = []
        self.work = 0
        """The elements that its calls have taken and given, a given one counting far less."""
        self.calls: list[tuple[Signature, list[Any], list[Held]]] = []

    def add_call(self, op: Signature, arguments: list[Any]) -> list[Held]:
        """Raises `Undrawable`, and then adds nothing."""
        given = for_kernel(arguments)
        _check_shapes(op, given)
        results = self._run(op, given)
        types = self._types_of(results)
        arguments = self.held(arguments)
        terms = _each(arguments, lambda leaf: leaf.value if isinstance(leaf, Held) else leaf)
        values = self._writer.add(_call(op, terms), op.name.split(".")[1], types)
        self.calls.append((op, arguments, _hold(values, results)))
        return self.calls[-1][2]

    def add_source(self, operation: Call, drawn: Drawn) -> Held:
        """A parameter or an input, whose elements are drawn anew when the graph runs."""
        values = self._writer.add(operation, "x", self._types_of([drawn.tensor]), early=True)
        self._leaves[drawn] = _hold(values, [drawn.tensor])[0]
        return self._leaves[drawn]

    def add_constant(self, drawn: Drawn) -> Held:
        """One that a pattern asks for, which takes no gradient."""
        return self._constant(drawn, learned=False)

    def held(self, argument: Any) -> Any:
        """The argument with a leaf for each drawn tensor."""
        return _each(argument, lambda leaf: self._leaf(leaf) if isinstance(leaf, Drawn) else leaf)

    def add_output(self, held: Held) -> None:
        if isinstance(held.value.type, TensorType):
            self._returned.append(copy_of(self._writer, held.value, "result"))
        elif held.value.type is not None:
            self._returned.append(held.value)
        else:
            return
        self._outputs.append(held)

    def finish(self) -> Module:
        self._writer.add_return(self._returned)
        return Source([self._writer]).module(self._rules)

    def dtypes(self) -> set[torch.dtype]:
        values = [
            *self._leaves.values(),
            *(held for _, _, results in self.calls for held in results),
        ]
        return {held.content.dtype for held in values if isinstance(held.content, torch.Tensor)}

    def sensitivity(self, output: int, share: float) -> float:
        """How far an output's elements move when every number on the way is off by up to this share
        of itself. That is far where large numbers cancel, and so is the effect of rounding."""
        generator = torch.Generator().manual_seed(0)
        moves = [0.0]
        with contextlib.suppress(Undrawable):  # a disturbed number may be out of a kernel's range
            exact = self._replay(output, lambda tensor: tensor)
            for _ in range(REPLAYS):
                other = self._replay(output, lambda tensor: disturbed(tensor, share, generator))
                if other.shape == exact.shape:
                    moves.append((other - exact).abs().nan_to_num(0, 0, 0).max().item())
        return max(moves)

    def stray_reader(self) -> str | None:
        """The operator of a call whose result depends on the memory beyond its operands, as a
        kernel's does that has not checked their sizes."""

        def results(op: Signature, arguments: list[Any], filling: int) -> list[Any]:
            torch.default_generator.manual_seed(0)
            return self._run(op, _each(for_kernel(arguments), lambda c: _followed_by(c, filling)))

        for op, arguments, _ in self.calls:
            with contextlib.suppress(Undrawable):
                if not all(map(_same, results(op, arguments, 0), results(op, arguments, 1))):
                    return op.name
        return None

    def _replay(self, output: int, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        def changed(content: Any) -> Any:
            is_tensor = isinstance(content, torch.Tensor)
            return with_strides(change(content), content.stride()) if is_tensor else content

        torch.default_generator.manual_seed(0)
        replayed = {held: changed(held.content) for held in self._leaves.values()}
        current = functools.partial(_content, replaced=replayed)
        for op, arguments, results in self.calls:
            computed = self._run(op, _each(arguments, current))
            replayed |= zip(results, map(changed, computed), strict=False)
        return torch.as_tensor(replayed[self._outputs[output]]).to(torch.complex128)

    def _leaf(self, drawn: Drawn) -> Held:
        if self._kind_of_leaves == "inputs" and drawn not in self._leaves:
            return self.add_source(Call("input"), drawn)
        return self._constant(drawn, learned=self._kind_of_leaves == "learned constants")

    def _constant(self, drawn: Drawn, learned: bool) -> Held:
        """Constants stand first, as a rule may put a node that uses one anywhere."""
        if drawn not in self._leaves:
            tensor = drawn.tensor
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            line = Call("constant", [drawn.elements])
            tags = {LEARNED: learned and real.is_floating_point()}
            values = self._writer.add(line, "x", self._types_of([real]), tags, early=True)
            if tensor.is_complex():
                line = Call("aten.view_as_complex", values)
                values = self._writer.add(line, "z", self._types_of([tensor]), early=True)
            self._leaves[drawn] = _hold(values, [tensor])[0]
        return self._leaves[drawn]

    def _types_of(self, contents: Sequence[Any]) -> list[Any]:
        try:
            return [self._types.of(content) for content in contents]
        except Unsupported as reason:
            raise Undrawable(str(reason)) from None

    def _run(self, op: Signature, arguments: list[Any]) -> list[Any]:
        kernel = find_operator(op.name)
        if kernel is None and not op.name.startswith(("sym.", "device.", "autograd.")):
            raise NoKernel(
                f"PyTorch has no operator {op.name}; --import the module that registers it"
            )
        self.work += _elements(arguments)
        try:
            results = (
                call_operator(kernel, arguments) if kernel else self._run_builtin(op, arguments)
            )
        except Exception as error:  # a kernel in Python may raise anything
            raise Undrawable(f"{op.name} fails: {first_line(error)}") from None
        self.work += _elements(results) // 16
        if _elements(results) > 16 * MOST_ELEMENTS:
            raise Undrawable(f"the result of {op.name} is too large")
        return results

    def _run_builtin(self, op: Signature, arguments: list[Any]) -> list[Any]:
        """One of the runtime's own operators on numbers, as a graph of one node."""
        writer = GraphWriter("one")
        types = [Word(kind if kind in ("float", "bool") else "int") for kind in op.results]
        results = writer.add(_call(op, arguments), "result", types)
        writer.add_return(results)
        module = Source([writer]).module(self._rules)
        return Program(module, "one", False).forward([], CommContext({}))


def _check_shapes(op: Signature, arguments: list[Any]) -> None:
    earlier: dict[str, Any] = {}
    for parameter, given in zip(op.parameters, arguments, strict=True):
        if isinstance(given, torch.Tensor):
            shape = required_shape(op.name, parameter.name, earlier)
            if shape not in (None, list(given.shape)):
                raise Undrawable(f"the {parameter.name} of {op.name} must have the shape {shape}")
        earlier[parameter.name] = given


def _followed_by(content: Any, filling: int) -> Any:
    """A copy of a tensor, in storage that goes on beyond its elements."""
    if not isinstance(content, torch.Tensor):
        return content
    used = content.untyped_storage().nbytes() // content.element_size()
    storage = content.new_full([used + MOST_ELEMENTS], filling)
    storage[:used] = content.as_strided([used], [1], 0)
    return storage.as_strided(content.shape, content.stride(), content.storage_offset())


def _same(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor):
        return bool(a == b or a != a)
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _elements(values: list[Any]) -> int:
    return sum(leaf.numel() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


def _hold(values: Sequence[Value], contents: Sequence[Any]) -> list[Held]:
    siblings: list[Held] = []
    siblings += [
        Held(value, content, siblings) for value, content in zip(values, contents, strict=True)
    ]
    return siblings


def _call(op: Signature, terms: Sequence[object]) -> Call:
    return Call(op.name, [], {p.name: term for p, term in zip(op.parameters, terms, strict=True)})


def _each(argument: Any, change: Callable[[Any], Any]) -> Any:
    return (
        [_each(item, change) for item in argument]
        if isinstance(argument, list)
        else change(argument)
    )


def _content(leaf: Any, replaced: Mapping[Held, Any]) -> Any:
    match leaf:
        case Held():
            return replaced.get(leaf, leaf.content)
        case Drawn():
            return leaf.tensor
        case Word(name):
            try:
                return from_word(name)
            except RuntimeError:
                raise NoKernel(f"PyTorch has no {name}") from None
    return leaf
