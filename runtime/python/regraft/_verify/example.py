"""Builds a graph that has a rule's pattern, from the leaves up."""

from collections.abc import Iterable
from typing import Any

import torch

from regraft._fx import writer
from regraft._verify.contracts import required_shape
from regraft._verify.dice import Dice
from regraft._verify.folding import folded_sizes, kept_dimensions
from regraft._verify.operands import STYLE, Operands, Undrawable
from regraft._verify.outline import (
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
from regraft._verify.sketch import Held, Sketch, for_kernel

_TRIES_PER_CALL = 10
_SELF, _OTHER = Parameter("self", "Tensor"), Parameter("other", "Tensor")
_ANY_OPERATOR = [
    Signature("aten.sin", [_SELF], ["Tensor"]),
    Signature("aten.t", [_SELF], ["Tensor"]),
    Signature("aten.div.Tensor", [_SELF, _OTHER], ["Tensor"]),
    Signature("aten.flip", [_SELF, Parameter("dims", "Dim", is_list=True)], ["Tensor"]),
]
_OWN_SLOTS = 1_000_000  # beyond any rule's


def build_example(sketch: Sketch, rule: Rule, dice: Dice) -> None:
    """Raises `Undrawable`."""
    _Builder(sketch, rule, dice).build()


class _Builder:
    def __init__(self, sketch: Sketch, rule: Rule, dice: Dice) -> None:
        self._sketch, self._dice = sketch, dice
        self._operands = Operands(dice, rule.literals, ordinary=rule.tolerance is not None)
        self._merged: dict[int, int] = {}
        self._shapes: dict[int, Call | Items | Literal] = {}
        self._bound: dict[int, Any] = {}
        self._open: set[int] = set()
        for shape in self._flatten(rule.constraints):
            self._shapes.setdefault(self._find(shape.slot), shape)
        kept = kept_dimensions([s.op.name for s in self._shapes.values() if isinstance(s, Call)])
        self._kept = dice.pick(STYLE, "folds", [None, *kept]) if kept else None
        if self._kept:
            self._operands.batched_rank = self._kept + dice.pick(STYLE, "batch", [1, 2, 2, 2, 3])

    def build(self) -> None:
        any_call = Call(ROOT, self._dice.pick(STYLE, "operator", _ANY_OPERATOR), None, _OWN_SLOTS)
        root = self._shapes.setdefault(self._find(ROOT), any_call)
        for slot, shape in self._shapes.items():
            if isinstance(shape, Call) and (shape is root or slot not in self._bound):
                self._consume(slot)
        if isinstance(root, Call) and self._dice.chance(STYLE, "sibling", 0.15):
            self._add_sibling(root)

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
        if self._dice.chance(STYLE, "gap", 0.1):  # for a rule that moves a node to its use
            self._add_bystander()
        for result in self._bound[slot].siblings if self._bound[slot] else []:
            self._sketch.add_output(result)

    def _add_bystander(self) -> None:
        slot = 2 * _OWN_SLOTS + 2 * len(self._sketch.calls)
        self._sketch.add_output(self._make(Call(slot, _ANY_OPERATOR[0], None, slot + 1))[0])

    def _add_sibling(self, root: Call) -> None:
        """A second call like the root, for rules that look for one. It shares some arguments."""
        for slot in map(self._find, range(root.first, root.first + len(root.op.parameters))):
            if slot not in self._shapes and self._dice.chance(STYLE, ("anew", slot), 0.4):
                self._bound.pop(slot, None)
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

    def _make(self, shape: Call) -> list[Held]:
        op, slots = shape.op, range(shape.first, shape.first + len(shape.op.parameters))
        if op.name in ("param", "input", "constant"):
            return [self._source(op.name, shape.first)]
        for slot in slots:
            self._prepare(slot)
        if not op.results:  # something must happen for an effect to have a bearing on
            self._add_bystander()
        known = _tensors(self._bound.get(self._find(slot)) for slot in reversed(slots))
        seen = self._operands.seen + known
        self._operands.bounds_checked = "backward" not in op.name and "unsafe" not in op.name
        for tries_left in reversed(range(_TRIES_PER_CALL)):
            self._operands.seen = list(seen)
            fresh: dict[int, Any] = {}
            try:
                results = self._sketch.add_call(op, self._arguments(op, slots, fresh))
                break
            except Undrawable:
                if not fresh or not tries_left:
                    raise
                for slot in self._dice.source.sample(sorted(fresh), -(-len(fresh) // 2)):
                    self._dice.forget(slot)
        self._bound |= {slot: self._sketch.held(value) for slot, value in fresh.items()}
        self._operands.seen += _tensors(results)
        return results

    def _arguments(self, op: Signature, slots: range, fresh: dict[int, Any]) -> list[Any]:
        arguments: list[Any] = []
        earlier: dict[str, Any] = {}
        for slot, parameter in zip(slots, op.parameters, strict=True):
            self._operands.required_shape = required_shape(op.name, parameter.name, earlier)
            if self._kept and parameter.is_list:
                self._fold(op, self._find(slot), fresh)
            arguments.append(self._argument(slot, parameter, fresh))
            (earlier[parameter.name],) = for_kernel(arguments[-1:])
        self._operands.required_shape = None
        return arguments

    def _fold(self, op: Signature, slot: int, fresh: dict[int, Any]) -> None:
        is_open = slot not in self._shapes and slot not in self._bound
        sizes = folded_sizes(op.name, self._operands.seen, self._kept or 0)
        if is_open and sizes is not None:
            fresh.setdefault(slot, sizes)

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
                elif more == "siblings" and items and isinstance(items[0], Held):
                    items += [other for other in items[0].siblings if other not in items]
                fresh[slot] = items
            case _:
                fresh[slot] = (
                    self._operands.item(slot, parameter, 0)
                    if item
                    else self._operands.draw(slot, parameter)
                )
        return fresh[slot]

    def _source(self, op: str, slot: int) -> Held:
        """A node that a pattern names by its role."""
        drawn = self._operands.item(slot, _SELF, 0)
        if op == "constant":
            return self._sketch.add_constant(drawn)
        name = getattr(self._shapes.get(self._find(slot)), "term", None)
        name = name or self._operands.item(slot, Parameter("name", "str"), 1)
        return self._sketch.add_source(writer.Call(op, [name] if op == "param" else []), drawn)


def _tensors(values: Iterable[object]) -> list[torch.Tensor]:
    contents = (value.content for value in values if isinstance(value, Held))
    return [content for content in contents if isinstance(content, torch.Tensor)]
