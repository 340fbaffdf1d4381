"""Finds how far a trace holds beyond its examples, by tracing again with one thing changed.

If the rule comes out the same, it needs no condition on that thing. If it differs just where it
held the thing itself, a variable goes there. Anything else becomes a condition.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from regraft._compat import private
from regraft._compat.literals import to_literal, to_word
from regraft._compat.signatures import operator_name
from regraft._draft.dimensions import needing_their_sign
from regraft._draft.examples import Examples, Function, Operand
from regraft._draft.traces import Dimension, Formula, Input, Place, Property, Trace, needed_by
from regraft._draft.tracing import Tracer
from regraft._draft.writer import Generality, RuleWriter, Unbound
from regraft._support.errors import Error

_FLOATS = "[f16, bf16, f32, f64]"
_TEXTS = ("none", "tanh", "mean", "sum", "floor", "trunc", "constant", "reflect")
_NEW_SIZE = 3


class Prober:
    def __init__(
        self, pattern: Function, replacement: Function, examples: Examples, stage: str
    ) -> None:
        """Raises `Misfit` if a function fails on the examples."""
        self._functions, self._examples, self._stage = (pattern, replacement), examples, stage
        self._symbolic = [name for name, value in examples.items() if type(value) in (int, float)]
        self._is_exact = False
        self.generality = Generality()
        self.fixed: list[str] = []
        """The parameters that are no variables, so that the rule is for their examples."""
        self.trace = self._trace({})
        if self.trace.mismatch:
            raise Error(f"{self.trace.mismatch}: a rule must keep each result's type")
        _check_results(self.trace)

    def probe(self) -> None:
        self._settle_numbers()
        self._grow_ones()
        if signed := needing_their_sign(self.trace):
            self.fixed += signed
            self._symbolic = [name for name in self._symbolic if name not in signed]
            self.trace = self._trace({})
        for name, value in self._examples.items():
            if not isinstance(value, Operand) and name not in (*self._symbolic, *signed):
                self._probe_setting(name, value)
        pinned = self._probe_property("dtype", _wider)
        self._require_kinds([name for name in self._tensors() if name not in pinned])
        self._probe_property("device", lambda _: torch.device("meta"))
        for name in self._tensors():
            self._probe_rank(name)
        self._probe_sizes()

    def _trace(self, changes: Mapping[str, object]) -> Trace:
        tracer = Tracer(self._examples | dict(changes), self._stage, self._symbolic, self._is_exact)
        return tracer.trace(*self._functions)

    def _first_that_runs(self, *changes: Mapping[str, Any]) -> tuple[Trace, Examples] | None:
        for index, change in enumerate(changes):
            with contextlib.suppress(Error):
                if change not in changes[:index]:
                    return self._trace(change), dict(change)
        return None

    def _tensors(self) -> dict[str, Operand]:
        """Those that the pattern binds."""
        bound = needed_by(self.trace.pattern.results)
        given = self._examples.items()
        return {name: x for name, x in given if isinstance(x, Operand) and Input(name) in bound}

    def _operands(self) -> dict[str, Operand]:
        return {name: x for name, x in self._examples.items() if isinstance(x, Operand)}

    def _require(self, condition: str, *names: str) -> None:
        conditions = (*self.generality.conditions, (condition, names))
        self.generality = replace(self.generality, conditions=conditions)

    def _mark(self, places: list[Place], variable: Input | Property) -> None:
        marks = dict.fromkeys(places, variable) | dict(self.generality.marks)
        self.generality = replace(self.generality, marks=marks)

    # Numbers and other settings.

    def _settle_numbers(self) -> None:
        """Keeps as symbols only the numbers that the rule can follow."""
        if self.trace.has_stand_ins and self._has_lost_a_float():
            self._is_exact = True
            self._symbolic = [n for n in self._symbolic if isinstance(self._examples[n], int)]
            self.trace = self._trace({})
        while lost := self._lost_numbers():
            self._symbolic = [name for name in self._symbolic if name not in lost]
            self.trace = self._trace({})

    def _has_lost_a_float(self) -> bool:
        """A decomposition may compute with a stand-in, or branch on it."""
        exact = Tracer(self._examples, self._stage, self._symbolic, True).trace(*self._functions)
        found = self.trace.differences(exact)
        return found is None or not all(isinstance(ours, Formula) for _, ours, _ in found)

    def _lost_numbers(self) -> set[str]:
        try:
            RuleWriter(self.trace, self.generality).write("probe")
        except Unbound as unbound:
            if unbound.name not in self._symbolic:
                raise
            return {unbound.name}
        return {origin.name for origin in self.trace.constants if isinstance(origin, Input)}

    def _probe_setting(self, name: str, value: object) -> None:
        probed = self._first_that_runs(*({name: other} for other in _others(value)))
        if probed is None:
            self.fixed.append(name)
            return
        other, changes = probed
        places = self._explained(other, value, changes[name])
        if places != [] and self.trace.differences(other, only_pattern=True) == []:
            raise Unbound(name)
        if places is None:
            self.fixed.append(name)
        else:
            self._mark(places, Input(name))

    def _explained(self, other: Trace, old: object, new: object) -> list[Place] | None:
        """Where the traces differ, if each has the changed thing itself there."""
        pair = [list(x) if isinstance(x, tuple) else to_literal(x) for x in (old, new)]
        found = self.trace.differences(other, whole=isinstance(old, tuple))
        if found is None or any(leaves != pair for _, *leaves in found):
            return None
        return [place for place, *_ in found]

    # Dtypes and devices.

    def _probe_property(self, function: str, change: Callable[[Any], Any]) -> set[str]:
        """Gives the tensors that it has tied to their examples'."""
        pinned: set[str] = set()
        done: set[str] = set()
        for name, example in self._tensors().items():
            old = getattr(example, function)
            if name in done or (new := change(old)) is None:
                continue
            alike = {n: x for n, x in self._operands().items() if getattr(x, function) == old}
            together = {n: replace(x, **{function: new}) for n, x in alike.items()}
            alone = [{name: together[name]}] if function == "dtype" else []
            if (probed := self._first_that_runs(*alone, together)) is None:
                continue
            done |= probed[1].keys()
            if (places := self._explained(probed[0], old, new)) is None:
                self._require(f"{function}({{}}) == {to_word(old).name}", name)
                pinned.add(name)
                continue
            for rival in {self.generality.marks.get(place) for place in places} - {None}:
                self._require(f"{function}({{}}) == {function}({{}})", name, rival.name)  # type: ignore[union-attr]
            self._mark(places, Property(function, name))
        return pinned

    def _require_kinds(self, names: list[str]) -> None:
        """What holds for floats need not for integers, which wrap around, nor for a number."""
        floats = [name for name in names if self._examples[name].dtype.is_floating_point]
        if len(floats) == 1:
            self._require(f"dtype({{}}) in {_FLOATS}", *floats)
        elif floats:
            holes = ", ".join("{}" for _ in floats)
            self._require(f"all([dtype(t) in {_FLOATS} for t in [{holes}]])", *floats)
        for name in (name for name in names if name not in floats):
            self._require(f"dtype({{}}) == {to_word(self._examples[name].dtype).name}", name)

    # Shapes.

    def _probe_rank(self, name: str) -> None:
        rank, operands = len(self._examples[name].shape), self._operands()
        widest = max((x.shape for x in operands.values()), key=len)
        size = widest[-rank - 1] if len(widest) > rank else _NEW_SIZE
        together = {n: _batched(x, size) for n, x in operands.items() if len(x.shape) == rank}
        probed = self._first_that_runs({name: together[name]}, together)
        if probed is not None and set(needing_their_sign(probed[0])) <= set(self.fixed):
            for style in self._styles(set(probed[1])):
                if _text(self.trace, style) == _text(probed[0], style):
                    self.generality = style
                    return
        writer = RuleWriter(self.trace, self.generality)
        writer.write("probe")
        if probed is not None or name in writer.sizes_read():
            self._require(f"rank({{}}) == {rank}", name)

    def _styles(self, names: set[str]) -> Iterator[Generality]:
        """The ways to count dimensions, the present one first."""
        now = self.generality
        for slices, sizes in itertools.product((now.slices_from_end, True), (set(), names)):
            yield replace(now, slices_from_end=slices, from_end=now.from_end | sizes)

    def _resized(self, old: int, new: int) -> dict[str, Operand]:
        return {
            name: replace(x, shape=tuple(new if size == old else size for size in x.shape))
            for name, x in self._operands().items()
            if old in x.shape
        }

    def _grow_ones(self) -> None:
        """Tracing takes a size of 1 for a constant, and examples often have a batch of one."""
        if (grown := self._resized(1, _NEW_SIZE)) and (probed := self._first_that_runs(grown)):
            other = probed[0]
            is_alike = self.trace.outline() == other.outline() and not other.mismatch
            if is_alike and len(other.branches) == len(self.trace.branches):
                self._examples, self.trace = other.examples, other

    def _probe_sizes(self) -> None:
        """A size that tracing has taken for a constant may stand in the rule as a number."""
        if not self.trace.reads_sizes and self._stage == "forward":
            return
        constants = [
            (size, name, d)
            for name, x in self._tensors().items()
            for d, size in enumerate(x.shape)
            if size < 2 or Dimension(name, d, len(x.shape)) in self.trace.constants
        ]
        for size, group in itertools.groupby(sorted(constants), lambda constant: constant[0]):
            probed = self._first_that_runs(self._resized(size, max(2 * size, _NEW_SIZE)))
            if probed and _text(probed[0], self.generality) == _text(self.trace, self.generality):
                continue
            for _, name, d in group:
                self._require(f"rank({{}}) == {len(self._examples[name].shape)}", name)
                self._require(f"shape({{}})[{d}] == {size}", name)


def _check_results(trace: Trace) -> None:
    old, new = trace.pattern.results, trace.replacement.results
    for before, after in zip(old, new, strict=False):
        if isinstance(before, Input) and before != after:
            raise Error(
                f"the pattern returns '{before.name}' as it is, so there is no call to match"
            )
    if all(isinstance(result, Input) for result in old):
        raise Error("the pattern calls no operator")
    for op in (call.op for call in trace.pattern.calls[:-1] if call.op is not None):
        if private.schema(op).is_mutable:
            raise Error(
                f"the pattern calls {operator_name(op)}, and no rule can match across a write: "
                "draft it for the step stage, which has none"
            )
    if trace.changes_nothing():
        raise Error("at this stage the two functions make the very same calls")


def _text(trace: Trace, generality: Generality) -> str:
    if len(trace.pattern.results) != len(trace.replacement.results):
        return trace.mismatch
    try:
        _check_results(trace)
        return RuleWriter(trace, generality).write("probe")
    except Error as error:
        return str(error)


def _others(value: object) -> list[object]:
    match value:
        case bool():
            return [not value]
        case int():
            return [value + 1, value - 1, 2 * value + 2]
        case float():
            return [value / 2 or 0.25]
        case str():
            return [text for text in _TEXTS if text != value]
        case torch.dtype():
            return [_wider(value) or torch.int16]
        case tuple():
            return [tuple(item + step for item in value) for step in (1, -1)]
    return []


def _wider(dtype: torch.dtype) -> torch.dtype | None:
    """Another float, which wins in a promotion if that can be."""
    if not dtype.is_floating_point:
        return None
    return torch.float64 if dtype == torch.float32 else torch.float32


def _batched(x: Operand, size: int) -> Operand:
    order = x.order and (0, *(d + 1 for d in x.order))
    return replace(x, shape=(size, *x.shape), order=order)
