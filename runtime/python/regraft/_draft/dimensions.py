"""Parameters that are dimensions, counted from the last.

A pattern binds a dimension in its positive form. A function that was given a negative one means
the same by that only if it hands it to calls of one rank, and does nothing else with it.
"""

from typing import Any

from regraft._compat import private
from regraft._compat.signatures import is_dimension
from regraft._draft.traces import Call, Formula, Input, Result, Trace, flat, operands


def needing_their_sign(trace: Trace) -> list[str]:
    """The parameters for which no variable can stand."""
    return [
        name for name, x in trace.examples.items() if _is_negative(x) and _needs_sign(trace, name)
    ]


def _is_negative(example: object) -> bool:
    items = example if isinstance(example, tuple) else [example]
    return any(isinstance(item, int) and item < 0 for item in items)


def _needs_sign(trace: Trace, name: str) -> bool:
    example = trace.examples[name]
    symbols = {symbol for symbol, origin in trace.origins.items() if origin == Input(name)}

    def formulas(argument: Any) -> list[Any]:
        found = (item.expression for item in flat([argument]) if isinstance(item, Formula))
        return [each for each in found if each.free_symbols & symbols]

    ranks: set[int | None] = {None for branch in trace.branches if branch.free_symbols & symbols}
    is_bound_as_one = False
    for call in trace.calls:
        for formal in private.schema(call.op).arguments if call.op else ():
            argument = call.arguments[formal.name]
            is_literal = not symbols and flat([argument]) == flat([_listed(example)])
            if call.op is not None and (is_literal or formulas(argument)):
                is_one = is_dimension(call.op, formal)
                is_bound_as_one |= is_one and call in trace.pattern.calls
                is_plain = is_one and symbols.issuperset(formulas(argument))
                ranks.add(_rank(trace, call) if is_plain else None)
    return is_bound_as_one and (None in ranks or len(ranks) > 1)


def _listed(example: object) -> object:
    return list(example) if isinstance(example, tuple) else example


def _rank(trace: Trace, call: Call) -> int:
    """That in which its dimensions count. A call may add one, as `stack` does."""
    tensors = [
        x.call.types[x.index] if isinstance(x, Result) else trace.examples[x.name]
        for x in operands(call)
    ]
    shapes = (getattr(tensor, "shape", ()) for tensor in (*tensors, *call.types))
    return max(map(len, shapes))
