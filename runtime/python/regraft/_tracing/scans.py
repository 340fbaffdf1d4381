"""Traces the associative scan of a state-space model as one operator.

PyTorch would unroll it for one length, or on a GPU leave an operator that only Inductor runs.
"""

import inspect
import operator
from typing import Any

import sympy
import torch
from torch._dynamo.variables import (
    ListVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._higher_order_ops.associative_scan import associative_scan
from torch.fx import Node

from regraft._fx.nodes import example
from regraft._tracing.overrides import instead_of, traced_call

_ARITHMETIC = {operator.mul: operator.mul, operator.add: operator.add}
_ARITHMETIC |= {torch.mul: operator.mul, torch.add: operator.add}


@instead_of(UserFunctionVariable, "call_function")
def _call_function(theirs: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.fn is associative_scan and traced_call(tx):
        given = inspect.signature(associative_scan).bind(*args, **kwargs).arguments
        if (result := _linear_scan(tx, **given)) is not None:
            return result
    return theirs(function, tx, args, kwargs)


def _linear_scan(tx: Any, combine_fn: Any, xs: Any, dim: Any, reverse: Any = None, **_: Any) -> Any:
    """If the scan composes the maps `h -> a * h + b`."""
    xs = xs.realize()
    pair = [x.realize() for x in xs.items] if type(xs) in (ListVariable, TupleVariable) else []
    if [type(x) for x in pair] != [TensorVariable] * 2 or (
        reverse and reverse.as_python_constant()
    ):
        return None
    a, b = (example(x.proxy.node) for x in pair)
    if (a.dtype, str(a.shape)) != (b.dtype, str(b.shape)):
        return None

    def call(target: Any, *operands: Any) -> Any:
        return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", target, operands, {}))

    probes = [call(torch.detach, x.as_proxy()) for x in pair * 2]
    combined = combine_fn.call_function(tx, [type(xs)(probes[:2]), type(xs)(probes[2:])], {})
    a1, b1, a2, b2 = symbols = sympy.symbols("a1 b1 a2 b2")
    known = {probe.proxy.node: symbol for probe, symbol in zip(probes, symbols, strict=True)}
    items = combined.items if type(combined) is type(xs) else []
    if [_polynomial(item.as_proxy().node, known) for item in items] != [a1 * a2, a2 * b1 + b2]:
        return None
    first, second, axis = *(x.as_proxy() for x in pair), dim.as_python_constant()
    scan = torch.ops.regraft.linear_scan.default
    return type(xs)([call(torch.cumprod, first, axis), call(scan, first, second, axis)])


def _polynomial(node: object, known: dict[Node, Any]) -> Any:
    if not isinstance(node, Node) or node.kwargs or node.target not in _ARITHMETIC:
        return known.get(node, sympy.nan)  # type: ignore[call-overload]
    return _ARITHMETIC[node.target](*(_polynomial(operand, known) for operand in node.args))
