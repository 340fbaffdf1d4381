"""Builds graphs without going through text. Nothing here imports PyTorch."""

from collections.abc import Mapping, Sequence

from regraft._config.rule_set import Graph, RuleSet, engine_of
from regraft._engine import Builder as Draft
from regraft._engine import Header
from regraft._ir.terms import Node, Value
from regraft._support.errors import Error


class Builder:
    """Adds nodes in execution order. A call that raises has changed nothing."""

    def __init__(
        self,
        rules: RuleSet,
        graph_name: str = "main",
        *,
        stage: str | None = None,
        exact_strides: bool = False,
    ) -> None:
        if not isinstance(rules, RuleSet):
            raise TypeError(f"expected a RuleSet, not {type(rules).__name__}")
        self._rules, self._properties = engine_of(rules), (stage, exact_strides)
        self._draft: Draft | None = self._rules.builder(self._header(graph_name))

    def declare(self, declaration: str) -> None:
        """An operator that the rule set lacks, as a graph file would declare it."""
        self._open().declare(declaration)

    def add(
        self,
        op: str,
        arguments: Sequence[object] = (),
        *,
        named: Mapping[str, object] | None = None,
        types: Sequence[object] | None = None,
        name: str | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> Node:
        """`op` is any that a `Node` has. Without `types`, the dialect infers those of the results.
        They are called `name`, with a number if that is taken."""
        given = None if types is None else list(types)
        names = [] if name is None else [name]
        self._open().add(op, list(arguments), dict(named or {}), given, names, dict(tags or {}))
        return self._open().last()

    def call(
        self,
        op: str,
        arguments: Sequence[object] = (),
        *,
        named: Mapping[str, object] | None = None,
        type: object = None,
        name: str | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> Value:
        """The same for an operator with one result."""
        if not self._open().gives_one_result(op):
            raise Error(f"{op} does not give exactly one result, so it needs 'add'")
        types = None if type is None else [type]
        return self.add(op, arguments, named=named, types=types, name=name, tags=tags).results[0]

    def input(self, type: object, name: str | None = None) -> Value:
        return self.call("input", type=type, name=name)

    def output(self, values: Sequence[object]) -> None:
        """Adds the `return`."""
        self.add("return", [list(values)])

    def next_graph(self, name: str) -> None:
        """Verifies the graph and starts another, whose nodes may name the earlier ones."""
        self._open().next_graph(self._header(name))

    def finish(self) -> Graph:
        """Verifies the graph and gives it. The builder then takes no more calls."""
        module, self._draft = self._open().finish(), None
        return Graph(self._rules, module, module.graphs()[-1])

    def _header(self, name: str) -> Header:
        return Header(name, *self._properties)

    def _open(self) -> Draft:
        if self._draft is None:
            raise Error("this builder has finished")
        return self._draft
