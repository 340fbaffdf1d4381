"""Builds the text of a graph file."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from regraft._compat import private
from regraft._compat.literals import to_word
from regraft._ir.terms import Size, TensorType, Value, Word, spell
from regraft._support.errors import Unsupported

Type = Word | TensorType | None

_FUNCTIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    "Min": "min",
    "Max": "max",
}


class Types:
    """Gives the types of traced values. Symbols are numbered as they appear, so that the text does
    not depend on the names that PyTorch chose."""

    def __init__(self) -> None:
        self._names: dict[sympy.Expr, str] = {}
        self.symbols: dict[str, torch.SymInt] = {}
        """The traced number behind each symbol that has stood alone as a size."""

    def of(self, value: object) -> Type:
        match value:
            case None:
                return None
            case torch.Tensor():
                return self._tensor(value)
            case bool() | torch.SymBool():
                return Word("bool")
            case float() | torch.SymFloat():
                return Word("float")
            case int() | torch.SymInt():
                known = private.statically_known_true(value >= 0)
                return Word("int", [self._size(value)] if known else [])
        raise Unsupported(f"a graph file cannot hold a {type(value).__name__}")

    def _tensor(self, tensor: torch.Tensor) -> TensorType:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Unsupported("a graph file cannot hold a sparse or nested tensor")
        shape = [self._size(size) for size in tensor.shape]
        strides = None if _contiguous(tensor) else [self._size(step) for step in tensor.stride()]
        return TensorType(to_word(tensor.dtype).name, shape, to_word(tensor.device).name, strides)

    def _size(self, size: int | torch.SymInt) -> int | Size:
        if isinstance(size, int):
            return size
        expression, nonnegative = private.symbolic_form(size)
        if expression.is_Integer:
            return int(expression)
        text = self._spell(expression, nonnegative) or self._symbol(expression)
        if text.isidentifier():
            self.symbols.setdefault(text, size)
        return Size(text)

    def _spell(self, expression: sympy.Expr, nonnegative: Any) -> str | None:
        """None where a part may be negative, which the engine's symbols never are."""
        if expression.is_Integer:
            return f"({expression})"
        function = _FUNCTIONS.get(type(expression).__name__)
        arguments = expression.args
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            arguments = (expression.base,) * int(expression.exp)
        elif not (expression.is_Add or expression.is_Mul or (function and len(arguments) == 2)):
            return self._symbol(expression) if nonnegative(expression) else None
        parts = [self._spell(argument, nonnegative) for argument in arguments]
        if None in parts:
            return None
        separator = ", " if function else " + " if expression.is_Add else "*"
        return f"{function or ''}({separator.join(map(str, parts))})"

    def _symbol(self, expression: sympy.Expr) -> str:
        return self._names.setdefault(expression, f"s{len(self._names)}")


def _contiguous(tensor: torch.Tensor) -> bool:
    """Unlike `is_contiguous`, this adds no guard on symbolic sizes."""
    known, expected = private.statically_known_true, 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not known(size == 1) and not known(stride == expected):
            return False
        expected *= size
    return True


class GraphWriter:
    """The lines of one graph."""

    def __init__(self, name: str, properties: str) -> None:
        self._lines = [f"graph {name}({properties}) {{"]
        self._early_lines = 1
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def add(
        self,
        operation: str,
        stem: str = "",
        types: Sequence[Type] = (),
        tags: Mapping[str, object] | None = None,
        early: bool = False,
    ) -> list[Value]:
        """Adds a node whose results are named after `stem`. Early nodes come before the others."""
        results = [Value(self._fresh(stem), type) for type in types]
        line = operation
        if results:
            line = f"{spell(results)[1:-1]} = {operation} : {spell(list(types))[1:-1]}"
        if given := [f"{name}={spell(value)}" for name, value in (tags or {}).items() if value]:
            line += f" {{{', '.join(given)}}}"
        self._lines.insert(self._early_lines if early else len(self._lines), line)
        self._early_lines += early
        return results

    def text(self) -> str:
        return "\n".join([*self._lines, "}\n"])

    def _fresh(self, stem: str) -> str:
        name = stem = re.sub(r"\W+", "_", stem).strip("_") or "value"
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name


def file_text(declarations: Sequence[str], graphs: Sequence[str]) -> str:
    return "".join(["regraft 1\n", *(f"{line}\n" for line in declarations), *graphs])


def call(op: str, arguments: Sequence[object], named: Mapping[str, object] | None = None) -> str:
    spelled = [spell(argument) for argument in arguments]
    spelled += [f"{name}={spell(argument)}" for name, argument in (named or {}).items()]
    return f"{op}({', '.join(spelled)})"


def add_parameter(writer: GraphWriter, name: str, type: Type, trainable: bool) -> Value:
    return writer.add(f"param {spell(name)}", name, [type], {"frozen": not trainable})[0]
