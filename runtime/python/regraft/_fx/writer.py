"""Collects the nodes of traced graphs, and hands them to the engine's builder."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import sympy
import torch

from regraft._compat import private
from regraft._compat.literals import to_word
from regraft._engine import Builder, Header, Module, Rules
from regraft._ir.terms import Size, TensorType, Value, Word
from regraft._support.errors import Error, Unsupported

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

    def __init__(self, symbols: Mapping[str, torch.SymInt] | None = None) -> None:
        self.symbols = dict(symbols or {})
        """The traced number behind each symbol that has stood alone as a size."""
        self.names = {private.symbolic_form(size)[0]: name for name, size in self.symbols.items()}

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
        strides = (
            None
            if private.is_known_contiguous(tensor)
            else [self._size(step) for step in tensor.stride()]
        )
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
        return self.names.setdefault(expression, f"s{len(self.names)}")


class Call(NamedTuple):
    """`op` may also be that of a line such as `param` or `return`."""

    op: str
    arguments: Sequence[object] = ()
    named: Mapping[str, object] = {}


class Misfit(Error):
    """The engine has refused the node with these tags."""

    tags: Mapping[str, object]


class GraphWriter:
    """The nodes of one graph."""

    def __init__(self, name: str, stage: str | None = None, exact_strides: bool = False) -> None:
        self.header = Header(name, stage, exact_strides)
        self.nodes: list[tuple[Call, list[Value], dict[str, object]]] = []
        self._early_nodes = 0
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def add(
        self,
        call: Call,
        stem: str = "",
        types: Sequence[Type] = (),
        tags: Mapping[str, object] | None = None,
        early: bool = False,
    ) -> list[Value]:
        """Adds a node whose results are named after `stem`. Early nodes come before the others."""
        results = [Value(self._fresh(stem), type) for type in types]
        given = {name: value for name, value in (tags or {}).items() if value}
        self.nodes.insert(self._early_nodes if early else len(self.nodes), (call, results, given))
        self._early_nodes += early
        return results

    def add_parameter(self, name: str, type: Type, trainable: bool) -> Value:
        return self.add(Call("param", [name]), name, [type], {"frozen": not trainable})[0]

    def add_return(self, returned: Sequence[object] = (), to_caller: Sequence[int] = ()) -> None:
        self.add(Call("return", [returned]), tags={"to_caller": list(to_caller)})

    def write_to(self, builder: Builder) -> None:
        for (op, arguments, named), results, tags in self.nodes:
            types, names = [value.type for value in results], [value.name for value in results]
            try:
                builder.add(op, list(arguments), dict(named), types, names, tags)
            except Error as error:
                misfit = Misfit(f"a traced call of {op} does not fit its dialect: {error}")
                misfit.tags = tags
                raise misfit from None

    def _fresh(self, stem: str) -> str:
        name = stem = re.sub(r"\W+", "_", stem).strip("_") or "value"
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name


class Source:
    """A module as it was traced. Each rule set has dialects of its own, and so builds its own."""

    def __init__(self, graphs: Sequence[GraphWriter] = (), text: str = "") -> None:
        self.graphs, self.text = list(graphs), text
        self.declarations: dict[str, None] = {}
        self._built: WeakKeyDictionary[Rules, Module] = WeakKeyDictionary()

    def module(self, rules: Rules) -> Module:
        """A copy, which the caller may rewrite."""
        if rules not in self._built:
            self._built[rules] = rules.read("step", self.text) if self.text else self._build(rules)
        return self._built[rules].copy()

    def condense(self, rules: Rules) -> None:
        """Keeps its text, in the place of the many objects that its nodes are."""
        self.text, self.graphs = self.module(rules).text(), []

    def _build(self, rules: Rules) -> Module:
        builder = rules.builder(self.graphs[0].header)
        for line in self.declarations:
            builder.declare(line)
        for graph in self.graphs:
            if graph is not self.graphs[0]:
                builder.next_graph(graph.header)
            graph.write_to(builder)
        return builder.finish()
