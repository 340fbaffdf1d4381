"""What a traced function computes, as calls on the pattern's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from regraft._compat import private
from regraft._draft.examples import Examples
from regraft._draft.formulas import spell_formula
from regraft._ir.terms import TensorType


@dataclass(frozen=True)
class Input:
    """A parameter of the pattern."""

    name: str


@dataclass(frozen=True)
class Property:
    """The `dtype` or the `device` of a parameter."""

    function: str
    name: str


@dataclass(frozen=True)
class Formula:
    """A number that follows from sizes and parameters."""

    expression: sympy.Basic
    is_float: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    op: private.Operator | None
    """None for a constant, whose one argument is its elements."""
    arguments: dict[str, Any]
    """For each parameter an `Input`, a `Result`, a `Formula`, a literal term or a list of these."""
    types: list[TensorType | None]
    """With a `Formula` for each symbolic size."""
    is_single: bool = True


@dataclass(frozen=True)
class Result:
    call: Call
    index: int = 0


Value = Input | Result


@dataclass(frozen=True)
class Body:
    calls: list[Call]
    """Those that the results need, in order."""
    results: list[Value]


@dataclass(frozen=True)
class Dimension:
    name: str
    index: int
    rank: int


Place = tuple[int, str, int | None]
"""A call's number in the trace, one of its parameters, and an item of that if it is a list."""


@dataclass
class Trace:
    examples: Examples
    pattern: Body
    replacement: Body
    origins: Mapping[sympy.Basic, Dimension | Input]
    """What each symbol stands for."""
    branches: list[sympy.Basic]
    """What the functions' own code has asked about sizes and numbers, with the answers it got."""
    constants: list[Dimension | Input]
    """The symbols that a call has taken for their examples."""
    equalities: list[tuple[sympy.Basic, ...]]
    """Pairs of symbols of which a computed tensor has one as its size, and which that size is only
    while both are equal, since either might be broadcast."""
    reads_sizes: bool
    """Whether the functions' own code has asked a tensor for any."""
    has_stand_ins: bool
    mismatch: str
    """How the types of the two functions' results differ, if they do."""

    @property
    def calls(self) -> list[Call]:
        return self.pattern.calls + self.replacement.calls

    def outline(self) -> list[list[object]]:
        return [[call.op for call in body.calls] for body in (self.pattern, self.replacement)]

    def differences(
        self, other: "Trace", whole: bool = False, only_pattern: bool = False
    ) -> list[tuple[Place, Any, Any]] | None:
        """Each with this trace's term and the other's, or None if they make other calls. Lists of
        one length are compared by their items, unless `whole`."""
        sides = 1 if only_pattern else 2
        if self.outline()[:sides] != other.outline()[:sides]:
            return None
        pairs: list[tuple[Place, Any, Any]] = []
        for number, call in enumerate(self.pattern.calls if only_pattern else self.calls):
            if call.op is None and call.types != other.calls[number].types:
                return None
            for name, a in call.arguments.items():
                b = other.calls[number].arguments[name]
                if isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and not whole:
                    pairs += [((number, name, i), a[i], b[i]) for i in range(len(a))]
                else:
                    pairs.append(((number, name, None), a, b))
        return [(place, a, b) for place, a, b in pairs if self._key(a) != other._key(b)]

    def changes_nothing(self) -> bool:
        before, after = (
            [self._key([*call.arguments.values()], body) for call in body.calls]
            + [self._key(body.results, body)]
            for body in (self.pattern, self.replacement)
        )
        return before == after and self.outline()[0] == self.outline()[1]

    def _key(self, term: Any, body: Body | None = None) -> object:
        """It is equal for terms that stand for the same in two traces."""
        match term:
            case list():
                return [self._key(item, body) for item in term]
            case Result(call, index):
                return (body or self).calls.index(call), index
            case Formula(expression):
                return spell_formula(expression, lambda symbol: str(self.origins[symbol]))
        return repr(term)


def flat(terms: Sequence[Any]) -> list[Any]:
    return [item for term in terms for item in (term if isinstance(term, list) else [term])]


def operands(call: Call) -> list[Value]:
    return [leaf for leaf in flat(list(call.arguments.values())) if isinstance(leaf, Value)]


def needed_by(values: Sequence[Value]) -> set[Value]:
    """They, and all that they are computed from."""
    found, pending = set(values), list(values)
    while pending:
        if isinstance(value := pending.pop(), Result):
            new = set(operands(value.call)) - found
            found |= new
            pending += new
    return found
