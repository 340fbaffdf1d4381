"""Writes a trace as a rule."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import sympy
import torch

from regraft._compat import private
from regraft._compat.literals import to_literal
from regraft._compat.signatures import default_of, operator_name
from regraft._draft.examples import Operand
from regraft._draft.formulas import spell_formula
from regraft._draft.layout import WIDTH, Form, Text, lines, on_one_line, prefixed, suffixed
from regraft._draft.names import Names
from regraft._draft.traces import (
    Call,
    Dimension,
    Formula,
    Input,
    Place,
    Property,
    Result,
    Trace,
    Value,
    flat,
    needed_by,
    operands,
)
from regraft._engine import spell
from regraft._ir.terms import TensorType, Word
from regraft._support.errors import Error

_aten = torch.ops.aten
_OPEN_END = 2**63 - 1
_DIMENSIONS_DROPPED: dict[object, int] = {_aten.slice.Tensor: 0, _aten.select.int: 1}
_SAYS_NOTHING = {"pin_memory": False, "layout": Word("strided")}


class Unbound(Error):
    """The rule needs a parameter that its pattern does not bind."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"the rule needs '{name}', but no call of the pattern takes that, "
            "so a match cannot tell what it is"
        )
        self.name = name


@dataclass(frozen=True)
class Generality:
    """How the rule goes beyond its examples, and where it must not."""

    marks: Mapping[Place, Input | Property] = field(default_factory=dict)
    """What stands for a literal of the trace."""
    from_end: frozenset[str] = frozenset()
    """The tensors whose dimensions are counted from the last."""
    slices_from_end: bool = False
    """Whether the same goes for indexing, as with `x[..., :n]`."""
    conditions: Sequence[tuple[str, Sequence[str]]] = ()
    """Each has a `{}` for each of its parameters."""


class RuleWriter:
    """Writes twice. The first time shows which variables are read, and so must be bound."""

    def __init__(self, trace: Trace, generality: Generality) -> None:
        self._trace, self._generality = trace, generality
        self._arguments = _marked(trace, generality)
        self._name_parameters()
        self._bound: set[object] = set()
        self._read: set[object] = set()
        self._needed: set[object] = set()
        self._equalities: dict[object, Any] = {}
        """The variables that stand for computed arguments, with what those must be."""
        self._symbols: set[sympy.Basic] = set()
        self._rounds = False
        """Whether it takes a float for one that is merely close."""

    def write(self, name: str) -> str:
        self._clauses()
        self._needed, self._bound = self._read, set()
        self._name_parameters()
        if self._trace.pattern.results == [self._root()]:
            self._name(self._root(), "y")
        for result in (r for call in self._trace.pattern.calls for r in self._results_of(call)):
            if result in self._needed:
                self._name(result)  # so that like names are numbered in the order of the calls
        pattern, clauses, edits = self._clauses()
        head = f"rule {name} {' '.join(self._modifiers())}:"
        whole = f"{head} {on_one_line(pattern)} => {on_one_line(edits[0])}"
        if not clauses and len(edits) == 1 and len(whole) <= WIDTH:
            return whole + "\n"
        first = f"{head} {on_one_line(pattern)}"
        written = [first] if len(first) <= WIDTH else [head, *lines(pattern, 2)]
        written += [
            line for text in (*clauses, prefixed("=> ", edits[0])) for line in lines(text, 2)
        ]
        written += [line for edit in edits[1:] for line in lines(edit, 5)]
        return "\n".join(written) + "\n"

    def sizes_read(self) -> set[str]:
        """The tensors whose sizes the written rule reads."""
        origins = (self._trace.origins[symbol] for symbol in self._symbols)
        return {origin.name for origin in origins if isinstance(origin, Dimension)}

    def _modifiers(self) -> list[str]:
        before, after = self._trace.pattern, self._trace.replacement
        may_match_again = self._root().call.op in (call.op for call in after.calls)
        draws = [[c.op for c in body.calls if _draws(c)] for body in (before, after)]
        approximate = "approximate 1e-5" if self._rounds else "approximate"
        return ["once"] * may_match_again + [approximate] + ["changes random"] * any(draws)

    def _root(self) -> Result:
        """The result that is computed last."""
        results = [r for r in self._trace.pattern.results if isinstance(r, Result)]
        return max(results, key=lambda result: self._trace.calls.index(result.call))

    def _clauses(self) -> tuple[Text, list[Text], list[Text]]:
        pattern = self._pattern(self._root())
        clauses = [c for result in self._trace.pattern.results for c in self._reach(result)]
        clauses += self._solutions()
        before, self._symbols = self._symbols, set()
        edits = self._edits()
        conditions = [*self._conditions(), *self._assumed_equal()]
        self._symbols |= before
        return pattern, clauses + [f"where {text}" for text in dict.fromkeys(conditions)], edits

    # Variables.

    def _name_parameters(self) -> None:
        self._names = Names()
        self._variables: dict[object, str] = {
            Input(name): self._names.fresh(name) for name in self._trace.examples
        }

    def _name(self, key: object, wish: str = "") -> str:
        if key not in self._variables:
            self._variables[key] = self._names.fresh(wish or _stem(key))
        return self._variables[key]

    def _use(self, key: object) -> str:
        if key not in self._bound:
            assert isinstance(key, Input)
            raise Unbound(key.name)
        self._read.add(key)
        return self._name(key)

    def _bind(self, key: object, wish: str = "") -> str:
        if key in self._bound:
            return self._use(key)
        self._bound.add(key)
        return ("" if key in self._needed else "_") + self._name(key, wish)

    # The pattern.

    def _pattern(self, value: Value) -> Text:
        if isinstance(value, Input) or value in self._bound:
            return self._bind(value)
        text = self._call_pattern(value.call, value not in self._trace.pattern.results)
        text = text if value.call.is_single else suffixed(text, f"[{value.index}]")
        self._bound.add(value)
        return prefixed(f"{self._name(value)} @ ", text) if value in self._needed else text

    def _call_pattern(self, call: Call, may_be_absent: bool = False) -> Text:
        given = self._given(call, {})
        items = [
            prefixed(label, self._argument_pattern((call, name), argument))
            for name, (label, argument) in given.items()
        ]
        optional = "?" if may_be_absent and _slices_everything(call) else ""
        return Form(f"{_operator(call)}{optional}(", items, ")")

    def _argument_pattern(self, key: tuple[Any, ...], argument: Any) -> Text:
        argument = self._plain(argument)
        if isinstance(argument, Value):
            return self._pattern(argument)
        if isinstance(argument, list):
            items = list(map(self._plain, argument))
            is_sizes = any(isinstance(item, Formula) for item in items) and not any(
                isinstance(item, Value) or _is_inexact(item) for item in items
            )
            if not is_sizes:
                patterns = [self._argument_pattern((*key, i), x) for i, x in enumerate(items)]
                return Form("[", patterns, "]")
        elif not isinstance(argument, Formula | Property):
            self._rounds |= _is_inexact(argument)
            return f"near({spell(argument)})" if _is_inexact(argument) else spell(argument)
        # A size is a number in one graph and a value in another, so a condition must compare it.
        self._equalities[key] = argument
        self._needed.add(key)
        return self._bind(key, "number" if key[1] in ("self", "other") else key[1])

    def _reach(self, value: Value) -> list[Text]:
        """The clauses that lead from what is matched to another result."""
        if value in self._bound:
            return []
        assert isinstance(value, Result)
        call = value.call
        if sibling := next((b for b in self._results_of(call) if b in self._bound), None):
            return [f"let {self._bind(value)} = results({self._use(sibling)})[{value.index}]"]
        connected = [x for x in operands(call) if self._is_connected(x)]
        if not connected:
            raise Error("the pattern's results share no tensor, so they make separate rules")
        anchor = next((x for x in connected if x in self._bound), connected[0])
        clauses = self._reach(anchor)
        source, alike = self._use(anchor), self._matched_like(call)
        text = suffixed(self._call_pattern(call), f" in users({source})")
        clauses.append(prefixed(f"for {self._bind(value if call.is_single else call)} @ ", text))
        if not call.is_single:
            clauses.append(f"let {self._bind(value)} = results({self._use(call)})[{value.index}]")
        for other in alike:
            pair = sorted([value, other], key=lambda result: self._trace.calls.index(result.call))
            clauses.append(f"where precedes({', '.join(map(self._use, pair))})")
        return clauses

    def _results_of(self, call: Call) -> list[Result]:
        return [Result(call, index) for index in range(len(call.types))]

    def _is_connected(self, value: Value) -> bool:
        return any(x in self._bound and self._is_tensor(x) for x in needed_by([value]))

    def _is_tensor(self, value: Value) -> bool:
        return isinstance(value, Result) or isinstance(self._trace.examples[value.name], Operand)

    def _matched_like(self, call: Call) -> list[Result]:
        """The calls that the same pattern might find again."""
        shared = set(operands(call))
        alike = (
            c for c in self._trace.pattern.calls if c.op == call.op and shared & {*operands(c)}
        )
        return [r for c in alike for r in self._results_of(c) if r in self._bound]

    # Conditions.

    def _solutions(self) -> list[Text]:
        """Of the parameters that the pattern has only in a formula, as in `1 - weight`."""
        clauses: list[Text] = []
        for key, formula in list(self._equalities.items()):
            symbols = formula.expression.free_symbols if isinstance(formula, Formula) else ()
            origins = {symbol: self._trace.origins[symbol] for symbol in symbols}
            free = [s for s, o in origins.items() if isinstance(o, Input) and o not in self._bound]
            found = sympy.Dummy(real=True)
            if len(free) == 1 and (solution := _solved(formula.expression, free[0], found)):
                text = spell_formula(solution, lambda s: self._symbol(s, {found: self._use(key)}))  # noqa: B023
                clauses.append(f"let {self._bind(origins[free[0]])} = {text}")
                del self._equalities[key]
        return clauses

    def _conditions(self) -> list[str]:
        conditions = [
            text.format(*(self._use(Input(name)) for name in names))
            for text, names in self._generality.conditions
        ]
        conditions += self._numbers()
        for key, wanted in self._equalities.items():
            pair = self._use(key), on_one_line(self._term(wanted))
            is_float = isinstance(wanted, Formula) and wanted.is_float
            self._rounds |= is_float
            conditions.append(("close({}, {})" if is_float else "{} == {}").format(*pair))
        return conditions + [spell_formula(branch, self._symbol) for branch in self._trace.branches]

    def _numbers(self) -> list[str]:
        """Arithmetic takes a tensor as it takes a number."""
        kinds: defaultdict[Input, set[str]] = defaultdict(set)
        for call in self._trace.pattern.calls:
            for formal in private.schema(call.op).arguments if call.op else ():
                for item in map(self._plain, flat([self._arguments[call][formal.name]])):
                    if isinstance(item, Input) and not self._is_tensor(item):
                        kinds[item].add(str(formal.real_type))
        return [f"not is_tensor({self._use(x)})" for x in kinds if kinds[x] == {"Tensor"}]

    def _assumed_equal(self) -> list[str]:
        return [
            f"{self._symbol(one)} == {self._symbol(other)}"
            for one, other in self._trace.equalities
            if self._symbols & {one, other}
            and all(Input(self._trace.origins[s].name) in self._bound for s in (one, other))
        ]

    # The replacement.

    def _edits(self) -> list[Text]:
        old, body = self._trace.pattern.results, self._trace.replacement
        pairs = {a: b for a, b in zip(old, body.results, strict=True) if a != b}
        calls = self._trace.calls
        first = min((r for r in pairs if isinstance(r, Result)), key=lambda r: calls.index(r.call))
        uses = Counter([*(x for call in body.calls for x in operands(call)), *pairs.values()])
        keeps_order = any(map(_writes, body.calls)) or sum(map(_draws, body.calls)) > 1
        is_early = first.call is not self._root().call
        edits: list[Text] = []
        for call in body.calls:
            own = self._results_of(call)
            is_result = any(result in pairs.values() for result in own)
            is_shared = sum(uses[result] for result in own) > 1
            if is_shared or (keeps_order and not is_result) or (is_early and is_result):
                text = self._call_term(call)
                self._bound.add(call)
                definition = prefixed(f"{self._name(call)} = ", text)
                edits.append(
                    suffixed(prefixed("insert ", definition), f" before {self._use(first)}")
                    if is_early
                    else prefixed("let ", definition)
                )
        leftovers = self._leftovers()
        if not edits and not leftovers and list(pairs) == [self._root()]:
            return [self._term(pairs[self._root()])]
        edits += [
            prefixed(f"replace {self._use(a)} with ", self._term(b)) for a, b in pairs.items()
        ]
        return edits + [f"erase {self._use(value)}" for value in leftovers]

    def _leftovers(self) -> list[Result]:
        """A call that draws random numbers does not go when nothing uses it. So it is erased, with
        those between it and the results."""
        body, lasting = self._trace.pattern, dict[Call, None]()
        for call in body.calls:
            sources = (x.call for x in operands(call) if isinstance(x, Result))
            is_result = any(result in body.results for result in self._results_of(call))
            if not is_result and (_draws(call) or lasting.keys() & {*sources}):
                lasting[call] = None
        return [next(r for r in self._results_of(c) if r in self._bound) for c in reversed(lasting)]

    def _term(self, term: Any) -> Text:
        match self._plain(term):
            case Result(call, index):
                if _slices_everything(call) or _ends_a_constant(call):
                    return self._term(call.arguments["self"])
                text = self._name(call) if call in self._bound else self._call_term(call)
                return text if call.is_single else suffixed(text, f"[{index}]")
            case Input() as parameter:
                return self._use(parameter)
            case Property(function, name):
                return f"{function}({self._use(Input(name))})"
            case Formula(expression):
                return spell_formula(expression, self._symbol)
            case list():
                return self._list(term)
        return spell(term)

    def _list(self, items: list[Any]) -> Text:
        """A run of one tensor's leading sizes is a slice of its shape."""
        origins = [self._trace.origins.get(getattr(item, "expression", None)) for item in items]
        start, count = origins[0] if origins else None, 0
        if isinstance(start, Dimension):
            leading = [Dimension(start.name, d, start.rank) for d in range(start.rank)]
            count = max(n for n in range(start.rank + 1) if origins[:n] == leading[:n])
            if count == start.rank or (count and start.name in self._generality.from_end):
                self._symbols.add(items[0].expression)
                whole = f"shape({self._use(Input(start.name))})"
                whole += f"[:{count - start.rank}]" if count < start.rank else ""
                rest = Form(f"{whole} + [", list(map(self._term, items[count:])), "]")
                return rest if rest.items else whole
        return Form("[", list(map(self._term, items)), "]")

    def _call_term(self, call: Call) -> Text:
        given = self._given(call, _SAYS_NOTHING).values()
        items = [prefixed(label, self._term(argument)) for label, argument in given]
        text = Form(f"{_operator(call)}(", items, ")")
        if call.op is not None and call.op.namespace in ("aten", "prims", "regraft"):
            return text
        types = ", ".join(self._annotation(result) for result in self._results_of(call))
        return suffixed(text, f" : {types if call.is_single else f'[{types}]'}")

    def _annotation(self, result: Result) -> str:
        """Only the user's program knows the type of the user's operator."""
        before, after = self._trace.pattern.results, self._trace.replacement.results
        if result in after:
            return f"type({self._use(before[after.index(result)])})"
        type = result.call.types[result.index]
        assert isinstance(type, TensorType)
        like = next(
            x
            for x in self._variables
            if x in self._bound and isinstance(x, Input) and self._is_tensor(x)
        )
        assert isinstance(like, Input)
        name, example = self._use(like), self._trace.examples[like.name]
        follows = result.call.op is not None and to_literal(example.dtype) == Word(type.dtype)
        device = f"device({name})" if result.call.op is not None else type.device
        sizes = on_one_line(self._list(type.shape))
        return f"tensor({f'dtype({name})' if follows else type.dtype}, {sizes}, {device})"

    # Both sides.

    def _given(self, call: Call, idle: Mapping[str, object]) -> dict[str, tuple[str, Any]]:
        """The arguments that are not their defaults, each with `name=` where it needs that."""
        arguments = self._arguments[call]
        if call.op is None:
            return {name: ("", argument) for name, argument in arguments.items()}
        given, by_name = {}, False
        for parameter in private.schema(call.op).arguments:
            name, argument = parameter.name, arguments[parameter.name]
            is_idle = name in idle and argument == idle[name]
            if parameter.has_default_value() and (is_idle or _is_default(argument, parameter)):
                by_name = True
            else:
                given[name] = f"{name}=" if by_name or parameter.kwarg_only else "", argument
        return given

    def _plain(self, term: Any) -> Any:
        """A formula that is one parameter or one number, as that."""
        if isinstance(term, Formula):
            if isinstance(origin := self._trace.origins.get(term.expression), Input):
                return origin
            if term.expression.is_Number:
                return (float if term.is_float else int)(term.expression)
        return term

    def _symbol(self, symbol: sympy.Basic, others: Mapping[sympy.Basic, str] = {}) -> str:
        if symbol in others:
            return others[symbol]
        self._symbols.add(symbol)
        origin = self._trace.origins[symbol]
        name = self._use(Input(origin.name))
        if isinstance(origin, Input):
            return name
        from_end = origin.name in self._generality.from_end
        return f"shape({name})[{origin.index - from_end * origin.rank}]"


def _marked(trace: Trace, generality: Generality) -> dict[Call, dict[str, Any]]:
    """Each call's arguments, with variables in the place of the literals that stood for them."""
    marks = generality.marks

    def marked(number: int, call: Call, name: str) -> Any:
        argument = marks.get((number, name, None), call.arguments[name])
        if isinstance(argument, list):
            return [marks.get((number, name, i), item) for i, item in enumerate(argument)]
        indexes = generality.slices_from_end and call.op in _DIMENSIONS_DROPPED and name == "dim"
        if indexes and isinstance(argument, int) and argument >= 0 and (type := call.types[0]):
            return argument - len(type.shape) - _DIMENSIONS_DROPPED[call.op]
        return argument

    return {
        call: {name: marked(number, call, name) for name in call.arguments}
        for number, call in enumerate(trace.calls)
    }


def _solved(expression: sympy.Basic, unknown: sympy.Basic, found: sympy.Basic) -> Any:
    """For a sum, a product or a quotient of floats with the unknown on one side."""
    if expression == unknown:
        return found
    holders = [part for part in expression.args if part.has(unknown)]
    if len(holders) != 1 or unknown.is_integer:
        return None
    others = [part for part in expression.args if not part.has(unknown)]
    if expression.is_Add:
        return _solved(holders[0], unknown, found - sympy.Add(*others))
    if expression.is_Mul:
        return _solved(holders[0], unknown, found / sympy.Mul(*others))
    if type(expression).__name__ == "FloatTrueDiv":
        divides = holders[0] == expression.args[1]
        rest = type(expression)(others[0], found) if divides else found * others[0]
        return _solved(holders[0], unknown, rest)
    return None


def _operator(call: Call) -> str:
    return "constant" if call.op is None else operator_name(call.op)


def _stem(key: object) -> str:
    call = key.call if isinstance(key, Result) else key
    assert isinstance(call, Call)
    return "held" if call.op is None else operator_name(call.op).split(".")[1].strip("_")


def _is_default(argument: Any, parameter: private.SchemaArgument) -> bool:
    default = default_of(parameter)
    return repr(argument) == repr(default if isinstance(default, list) else to_literal(default))


def _is_inexact(term: object) -> bool:
    """Code computes such a number in several ways, which round differently."""
    return isinstance(term, float) and math.isfinite(term) and Fraction(term).denominator > 1024


def _draws(call: Call) -> bool:
    return call.op is not None and torch.Tag.nondeterministic_seeded in call.op.tags


def _writes(call: Call) -> bool:
    return call.op is not None and private.schema(call.op).is_mutable and not _ends_a_constant(call)


def _ends_a_constant(call: Call) -> bool:
    """`torch.tensor` leaves this, which does nothing."""
    source = call.arguments.get("self")
    is_fresh = isinstance(source, Result) and source.call.op is _aten.lift_fresh_copy.default
    return is_fresh and call.op is _aten.detach_.default


def _slices_everything(call: Call) -> bool:
    """`x[:]` leaves this along a symbolic size, and nothing along a number."""
    bounds = [call.arguments.get(name) for name in ("start", "end", "step")]
    return call.op is _aten.slice.Tensor and bounds in ([0, _OPEN_END, 1], [None, None, 1])
