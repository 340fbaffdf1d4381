"""Spells SymPy's expressions in the rule language."""

from collections.abc import Callable

import sympy

from regraft._engine import spell
from regraft._support.errors import Error

_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(9)
_SIGNS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), ("//", _PRODUCT)),
    **dict.fromkeys(("Mod", "PythonMod"), ("%", _PRODUCT)),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ("/", _PRODUCT)),
}
_POWERS = ("Pow", "FloatPow", "PowByNatural")
_FUNCTIONS = {"Min": "min", "Max": "max", "Abs": "abs", "OpaqueUnaryFn_sqrt": "sqrt"}

Spelt = tuple[str, int]
"""Text, and how tightly its outermost sign binds."""


def spell_formula(expression: sympy.Basic, name_of: Callable[[sympy.Basic], str]) -> str:
    """The text does not depend on the names that PyTorch gave the symbols."""
    return _Speller(name_of).spell(expression)[0]


class _Speller:
    def __init__(self, name_of: Callable[[sympy.Basic], str]) -> None:
        self._name_of = name_of

    def spell(self, expression: sympy.Basic) -> Spelt:
        kind, parts = type(expression).__name__, expression.args
        if expression.is_Symbol:
            return self._name_of(expression), _ATOM
        if expression.is_Number:
            number = int(expression) if expression.is_Integer else float(expression)
            return spell(number), _SIGN if number < 0 else _ATOM
        if kind in ("ToFloat", "Identity"):
            return self.spell(parts[0])
        if expression.is_Add:
            return self._sum(parts), _SUM
        if expression.is_Mul:
            return self._product(expression), _PRODUCT
        if expression.is_Relational:
            left, right = (self._within(part, _SUM) for part in parts)
            return f"{left} {expression.rel_op} {right}", _COMPARISON
        if kind in ("And", "Or"):
            level = _AND if kind == "And" else _OR
            return f" {kind.lower()} ".join(sorted(self._within(p, level) for p in parts)), level
        if kind == "Not":
            return f"not {self._within(parts[0], _NOT)}", _NOT
        if kind in _SIGNS:
            sign, level = _SIGNS[kind]
            return f"{self._within(parts[0], level)} {sign} {self._within(parts[1], _SIGN)}", level
        if kind in _POWERS:
            return f"{self._within(parts[0], _ATOM)} ** {self._within(parts[1], _ATOM)}", _POWER
        if kind in _FUNCTIONS and len(parts) <= 2:
            return (
                f"{_FUNCTIONS[kind]}({', '.join(sorted(self.spell(p)[0] for p in parts))})",
                _ATOM,
            )
        raise Error(f"the functions compute a number with {kind}, which the rule language lacks")

    def _within(self, expression: sympy.Basic, level: int) -> str:
        text, own = self.spell(expression)
        return text if own >= level else f"({text})"

    def _sum(self, terms: tuple[sympy.Expr, ...]) -> str:
        signed = []
        for term in terms:
            is_negative = bool(term.as_coeff_Mul()[0] < 0)
            own = self._within(-term if is_negative else term, _PRODUCT)
            signed.append((is_negative, bool(term.is_Number), own))
        text = "".join(
            f" {'-' if negative else '+'} {term}" for negative, _, term in sorted(signed)
        )
        return text[3:] if text.startswith(" +") else f"-{text[3:]}"

    def _product(self, expression: sympy.Expr) -> str:
        coefficient, rest = expression.as_coeff_Mul()
        factors = sympy.Mul.make_args(rest)
        text = " * ".join(sorted(self._within(factor, _SIGN) for factor in factors))
        if abs(float(coefficient)) == 1:
            return text if coefficient > 0 else f"-{text}"
        return f"{self.spell(coefficient)[0]} * {text}"
