"""Fake tensors with symbolic sizes, and tracing on them, outside any compilation."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
)
from torch.utils._sympy.numbers import int_oo

NEEDS_ELEMENTS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
"""What a call on fake tensors raises when its result depends on what they hold."""
HAS_NO_META = (fake_tensor.UnsupportedOperatorException, NotImplementedError)

as_traced = enable_python_dispatcher
"""A context with the meta functions and decompositions that tracing uses."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A fake mode logs a meta function's error, with its traceback, before it raises it."""
    with mock.patch.object(fake_tensor.log, "disabled", True):
        yield


class _Environment(ShapeEnv):
    """Symbols that a call needs equal keep their names, and so tell where each size was read."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.answers: list[sympy.Basic] = []

    def evaluate_expr(self, orig_expr: sympy.Basic, *arguments: Any, **named: Any) -> sympy.Basic:
        answer = super().evaluate_expr(orig_expr, *arguments, **named)
        if orig_expr.free_symbols and answer in (sympy.true, sympy.false):
            self.answers.append(orig_expr if answer else sympy.Not(orig_expr))
        elif orig_expr.free_symbols:
            self.answers.append(sympy.Eq(orig_expr, answer))
        return answer

    def _set_replacement(self, a: sympy.Symbol, tgt: sympy.Expr, msg: str) -> None:
        if tgt.is_Number:
            super()._set_replacement(a, tgt, msg)


class SymbolicSizes:
    """A fake mode of its own. Where code must know a symbol, it gets the example, and that is noted
    as a guard."""

    def __init__(self) -> None:
        self._environment: Any = _Environment(
            duck_shape=False, allow_dynamic_output_shape_ops=False, allow_scalar_outputs=False
        )
        self.mode = fake_tensor.FakeTensorMode(shape_env=self._environment)

    def size(self, example: int) -> Any:
        """The example is at least 2."""
        source = self._source()
        # For a positive symbol SymPy would give some answers itself, which `answers` would lack.
        symbol = self._environment.create_symbol(example, source, DimDynamic.DYNAMIC, positive=None)
        self._environment.constrain_symbol_range(symbol, 2, int_oo)
        return self._environment.create_symintnode(symbol, hint=example, source=source)

    def number(self, example: float) -> Any:
        """An integer or a float, of any sign."""
        source, environment = self._source(), self._environment
        symbol = environment.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
        is_whole = isinstance(example, int)
        make = environment.create_symintnode if is_whole else environment.create_symfloatnode
        return make(symbol, hint=example, source=source)

    def guards(self) -> list[sympy.Basic]:
        return [guard.expr for guard in self._environment.guards]

    def answers(self) -> list[sympy.Basic]:
        """All that code has been told of the symbols. What was known already makes no guard."""
        return list(self._environment.answers)

    def is_constant(self, symbol: sympy.Symbol) -> bool:
        """Whether a guard has taken it for its example."""
        return bool(self._environment.replace(symbol).is_Number)

    def trace(self, function: Callable[..., Any], inputs: Sequence[object]) -> GraphModule:
        """In ATen's operators, with the composite ones such as `linear` still whole."""
        with self.mode, torch.no_grad(), as_traced():
            return make_fx(function, pre_dispatch=True)(*inputs)

    def lower(self, graph: GraphModule, inputs: Sequence[object]) -> GraphModule:
        """In the operators of a step's forward: decomposed as for autograd, and with no writes."""
        with self.mode, as_traced():
            return make_fx(dispatch_functionalize(graph, FunctionalTensorMode()))(*inputs)

    def _source(self) -> ConstantSource:
        return ConstantSource(f"number{len(self._environment.backed_var_to_val)}")


def expression_of(number: Any) -> sympy.Expr:
    """As it was computed, whatever guards have shown since."""
    return number.node._expr


def example_of(number: Any) -> Any:
    """This adds no guard."""
    return number.node.hint
