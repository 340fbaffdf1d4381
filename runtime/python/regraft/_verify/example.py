"""Builds a graph that has a rule's pattern, from the leaves up.

Each call is run as it is drawn, which gives its type and weeds out arguments that it rejects. The
leaves are constants, so the graph's text is a whole counterexample.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from regraft._engine import Rules
from regraft._errors import Unsupported, first_line
from regraft._literals import from_word
from regraft._outline import (
    ROOT,
    Call,
    Choice,
    Constraint,
    Items,
    Literal,
    Parameter,
    Rule,
    Same,
    Signature,
)
from regraft._runtime import Program, Transport
from regraft._signatures import call_operator, find_operator
from regraft._terms import TensorType, Value, Word, spell
from regraft._verify.dice import Dice
from regraft._verify.operands import MOST_ELEMENTS, STYLE, Drawn, Operands, Undrawable
from regraft._writer import GraphWriter, Types, call, file_text

_TRIES_PER_CALL = 8
_SELF, _OTHER = Parameter("self", "Tensor"), Parameter("other", "Tensor")
_ANY_OPERATOR = [
    Signature("aten.sin", [_SELF], ["Tensor"]),
    Signature("aten.t", [_SELF], ["Tensor"]),
    Signature("aten.div.Tensor", [_SELF, _OTHER], ["Tensor"]),
    Signature("aten.flip", [_SELF, Parameter("dims", "Dim", is_list=True)], ["Tensor"]),
]
_OWN_SLOTS = 1_000_000  # beyond any rule's


class NoKernel(Undrawable):
    """No other draw will do better."""


@dataclass(frozen=True, eq=False)
class _Held:
    """A value of the graph with its content, and all the results of its node."""

    value: Value
    content: Any
    siblings: list["_Held"]


def consumer(value: Value) -> tuple[str, TensorType]:
    """A call that copies a tensor, and its type. A rule would be refused at an output itself, if
    that came to share an input's storage."""
    assert isinstance(value.type, TensorType)
    copy = call("aten.clone", [value], {"memory_format": Word("contiguous_format")})
    return copy, dataclasses.replace(value.type, strides=None)


class Example:
    def __init__(self, rules: Rules, rule: Rule, dice: Dice) -> None:
        """Raises `Undrawable`."""
        self._rules, self._dice = rules, dice
        self._operands = Operands(dice, rule.literals, ordinary=rule.tolerance is not None)
        self._writer, self._types = GraphWriter("example", ""), Types()
        self._merged: dict[int, int] = {}
        self._shapes: dict[int, Call | Items | Literal] = {}
        self._bound: dict[int, Any] = {}
        self._open: set[int] = set()
        self._outputs: list[Value] = []
        self.tensors: list[torch.Tensor] = []
        """Every tensor that the graph holds or computes."""

        for shape in self._flatten(rule.constraints):
            self._shapes.setdefault(self._find(shape.slot), shape)
        any_call = Call(ROOT, dice.pick(STYLE, "operator", _ANY_OPERATOR), None, _OWN_SLOTS)
        root = self._shapes.setdefault(self._find(ROOT), any_call)
        for slot, shape in self._shapes.items():
            if isinstance(shape, Call) and (shape is root or slot not in self._bound):
                self._consume(slot)
        if isinstance(root, Call) and dice.chance(STYLE, "sibling", 0.15):
            self._add_sibling(root)
        self._writer.add(f"return {spell(self._outputs)[1:-1]}")
        self.text = file_text([], [self._writer.text()])

    def _flatten(self, constraints: Iterable[Constraint]) -> list[Call | Items | Literal]:
        """Takes one branch of each choice, and merges the slots that must be the same."""
        shapes: list[Call | Items | Literal] = []
        for constraint in constraints:
            match constraint:
                case Choice(slot, branches):
                    shapes += self._flatten(self._dice.pick(STYLE, (slot, id(branches)), branches))
                case Same(slot, other):
                    self._merged[self._find(slot)] = self._find(other)
                case _:
                    shapes.append(constraint)
        return shapes

    def _find(self, slot: int) -> int:
        while self._merged.get(slot, slot) != slot:
            slot = self._merged[slot]
        return slot

    def _consume(self, slot: int) -> None:
        self._prepare(slot)
        held = self._bound[slot]
        for result in held.siblings if held else []:
            if isinstance(result.value.type, TensorType):
                copy, type = consumer(result.value)
                self._outputs += self._writer.add(copy, "result", [type])
            elif result.value.type is not None:
                self._outputs.append(result.value)

    def _add_sibling(self, root: Call) -> None:
        """A second call like the root, for rules that look for one. It shares some arguments."""
        slots = range(root.first, root.first + len(root.op.parameters))
        for slot in slots:
            if self._find(slot) not in self._shapes and self._dice.chance(
                STYLE, ("anew", slot), 0.3
            ):
                self._bound.pop(self._find(slot), None)
        del self._bound[self._find(ROOT)]
        self._consume(self._find(ROOT))

    def _prepare(self, slot: int) -> None:
        """Makes the calls that the slot, or an item of it, must be a result of."""
        slot = self._find(slot)
        if slot in self._bound:
            return
        if slot in self._open:
            raise Undrawable("its pattern contains itself")
        self._open.add(slot)
        match self._shapes.get(slot):
            case Items(_, first, count):
                for item in range(first, first + count):
                    self._prepare(item)
            case Call() as shape:
                results = self._make(shape)
                index = shape.result
                if index is None:
                    index = self._dice.pick(STYLE, ("result", slot), [0, 0, len(results) - 1])
                if results and index >= len(results):
                    raise Undrawable(f"{shape.op.name} has too few results")
                self._bound[slot] = results[index] if results else None
        self._open.remove(slot)

    def _make(self, shape: Call) -> list[_Held]:
        op, slots = shape.op, range(shape.first, shape.first + len(shape.op.parameters))
        if op.name in ("param", "input", "constant"):
            return [self._leaf(op.name, shape.first)]
        for slot in slots:
            self._prepare(slot)
        if not op.results:  # something must happen for an effect to have a bearing on
            self._add_bystander()
        seen = self._operands.seen
        for tries_left in reversed(range(_TRIES_PER_CALL)):
            known = (self._bound.get(self._find(slot)) for slot in reversed(slots))
            self._operands.seen = seen + [held.content for held in known if _is_tensor(held)]
            fresh: dict[int, Any] = {}
            try:
                arguments = [
                    self._argument(s, p, fresh) for s, p in zip(slots, op.parameters, strict=True)
                ]
                results = self._run(op, arguments)
                break
            except Undrawable as failure:
                if not fresh or not tries_left or isinstance(failure, NoKernel):
                    raise
                for slot in fresh:
                    self._dice.forget(slot)
        written: dict[int, _Held] = {}
        self._bound |= {slot: self._write_leaves(value, written) for slot, value in fresh.items()}
        terms = _terms(self._write_leaves(arguments, written))
        return self._add(_spell_call(op, terms), op.name.split(".")[1], results)

    def _add_bystander(self) -> None:
        slot = 2 * _OWN_SLOTS + 2 * len(self._bound)
        self._bound[slot] = self._make(Call(slot, _ANY_OPERATOR[0], None, slot + 1))[0]
        self._consume(slot)

    def _argument(
        self, slot: int, parameter: Parameter, fresh: dict[int, Any], item: bool = False
    ) -> Any:
        slot = self._find(slot)
        if slot in self._bound or slot in fresh:
            return self._bound.get(slot, fresh.get(slot))
        match self._shapes.get(slot):
            case Literal(_, term):
                return term
            case Items(_, first, count, open):
                items = [self._argument(first + i, parameter, fresh, True) for i in range(count)]
                more = (
                    self._dice.pick(slot, "more", ["none", "one", "siblings"]) if open else "none"
                )
                if more == "one":
                    items.append(self._operands.item(slot, parameter, 0))
                elif more == "siblings" and items and isinstance(items[0], _Held):
                    items += [other for other in items[0].siblings if other not in items]
                fresh[slot] = items
            case _:
                fresh[slot] = (
                    self._operands.item(slot, parameter, 0)
                    if item
                    else self._operands.draw(slot, parameter)
                )
        return fresh[slot]

    def _run(self, op: Signature, arguments: list[Any]) -> list[Any]:
        kernel = find_operator(op.name)
        try:
            results = (
                call_operator(kernel, _contents(arguments))
                if kernel
                else self._run_builtin(op, arguments)
            )
        except NoKernel:
            raise
        except Exception as error:  # a kernel in Python may raise anything
            raise Undrawable(f"{op.name} fails: {first_line(error)}") from None
        if any(isinstance(r, torch.Tensor) and r.numel() > 16 * MOST_ELEMENTS for r in results):
            raise Undrawable(f"the result of {op.name} is too large")
        return results

    def _run_builtin(self, op: Signature, arguments: list[Any]) -> list[Any]:
        """One of the runtime's own operators on numbers, as a graph of one node."""
        if not op.name.startswith(("sym.", "device.", "autograd.")):
            raise NoKernel(
                f"PyTorch has no operator {op.name}; --import the module that registers it"
            )
        writer = GraphWriter("one", "")
        types = [Word(kind if kind in ("float", "bool") else "int") for kind in op.results]
        results = writer.add(_spell_call(op, _contents(arguments)), "result", types)
        writer.add(f"return {spell(results)[1:-1]}")
        module = self._rules.read("one", file_text([], [writer.text()]))
        return Program(module, "one", False).forward([], Transport(""))

    def _leaf(self, op: str, slot: int) -> _Held:
        """A node that a pattern names by its role. Only a constant keeps these elements."""
        drawn = self._operands.item(slot, _SELF, 0)
        if op == "constant":
            held: _Held = self._write_leaves(drawn, {})
            return held
        name = getattr(self._shapes.get(self._find(slot)), "term", None)
        name = name or self._operands.item(
            slot, Parameter("name", "str", default=f"weight{slot}"), 1
        )
        return self._add(f"param {spell(name)}" if op == "param" else op, "x", [drawn.tensor])[0]

    def _write_leaves(self, argument: Any, written: dict[int, _Held]) -> Any:
        if isinstance(argument, list):
            return [self._write_leaves(item, written) for item in argument]
        if not isinstance(argument, Drawn):
            return argument
        if id(argument) not in written:
            tensor = argument.tensor
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            (held,) = self._add(f"constant {spell(argument.elements)}", "x", [real])
            if tensor.is_complex():
                (held,) = self._add(call("aten.view_as_complex", [held.value]), "z", [tensor])
            written[id(argument)] = held
        return written[id(argument)]

    def _add(self, operation: str, stem: str, contents: Sequence[Any]) -> list[_Held]:
        try:
            values = self._writer.add(operation, stem, [self._types.of(c) for c in contents])
        except Unsupported as reason:
            raise Undrawable(str(reason)) from None
        siblings: list[_Held] = []
        siblings += [
            _Held(v, content, siblings) for v, content in zip(values, contents, strict=True)
        ]
        tensors = [held.content for held in siblings if _is_tensor(held)]
        self.tensors += tensors
        self._operands.seen += tensors
        return siblings


def _spell_call(op: Signature, terms: Sequence[object]) -> str:
    return call(op.name, [], {p.name: term for p, term in zip(op.parameters, terms, strict=True)})


def _is_tensor(held: object) -> TypeGuard[_Held]:
    return isinstance(held, _Held) and isinstance(held.content, torch.Tensor)


def _contents(argument: Any) -> Any:
    match argument:
        case list():
            return [_contents(item) for item in argument]
        case _Held(content=content) | Drawn(tensor=content):
            return content
        case Word(name):
            return from_word(name)
    return argument


def _terms(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_terms(item) for item in argument]
    return argument.value if isinstance(argument, _Held) else argument
