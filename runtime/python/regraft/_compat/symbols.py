"""The symbolic sizes of the graph that is being compiled, in a form that outlasts the process."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from regraft._compat import private

Spelt = int | str | list[Any]
"""A number, a symbol's name, or a function's name with its arguments."""

_OF_SYMPY = "Add Mul Pow And Or Not Equality Unequality LessThan GreaterThan"
_OF_TORCH = "FloorDiv CleanDiv Mod PythonMod Min Max"
_FUNCTIONS = {
    **{name: getattr(sympy, name) for name in _OF_SYMPY.split()},
    **{f"Strict{name}": getattr(sympy, f"Strict{name}") for name in ("LessThan", "GreaterThan")},
    **{name: getattr(functions, name) for name in _OF_TORCH.split()},
}


class Symbols:
    """From the moment that it is made."""

    def __init__(self) -> None:
        mode: Any = private.fake_mode()
        self._environment = mode.shape_env
        self._guards = len(self._environment.guards)
        self._known = {str(symbol): symbol for symbol in self._environment.var_to_range}

    def facts(self) -> str:
        """All that tracing takes for granted."""
        known = self._environment
        guards = sorted(str(guard.expr) for guard in known.guards)
        ranges = sorted(f"{symbol} in {bounds}" for symbol, bounds in known.var_to_range.items())
        return "\n".join([*guards, *ranges])

    def new_guards(self) -> list[Spelt]:
        """What tracing has assumed since."""
        return [self.spell(guard.expr) for guard in self._environment.guards[self._guards :]]

    def assume(self, guards: Sequence[Spelt]) -> bool:
        """Adds the guards, if all hold for this call."""
        claims = list(map(self.read, guards))
        holds = all(bool(claim.xreplace(self._hints())) for claim in claims)
        return holds and all(self._environment.evaluate_expr(claim) for claim in claims)

    def spell(self, expression: Any) -> Spelt:
        """Raises `KeyError` if another process could not read it."""
        if expression.is_Integer:
            return int(expression)
        if expression in self._hints() and str(expression) in self._known:
            return str(expression)
        if _FUNCTIONS[name := type(expression).__name__] is not type(expression):
            raise KeyError(name)
        return [name, *map(self.spell, expression.args)]

    def read(self, spelt: Spelt) -> Any:
        if isinstance(spelt, list):
            return _FUNCTIONS[spelt[0]](*map(self.read, spelt[1:]))
        return self._known[spelt] if isinstance(spelt, str) else sympy.Integer(spelt)

    def number(self, expression: Any) -> torch.SymInt:
        hint = int(expression.xreplace(self._hints()))
        return self._environment.create_symintnode(expression, hint=hint)  # type: ignore[no-any-return]

    def _hints(self) -> Any:
        """The value of each symbol that the inputs tell."""
        return self._environment.backed_var_to_val
