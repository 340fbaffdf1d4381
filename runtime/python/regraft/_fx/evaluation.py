"""Runs a call of PyTorch's on constants, for rules that ask for the `elements` of its results."""

from collections.abc import Sequence
from typing import Any

import torch

from regraft._compat import private
from regraft._compat.literals import from_word, to_word
from regraft._compat.signatures import call_operator, find_operator
from regraft._engine import Module
from regraft._ir.terms import Node, TensorType, Value, Word


def evaluate_module(call: Module) -> list[list[Any]] | None:
    return evaluate(call.nodes(call.graphs()[0]))


def evaluate(nodes: Sequence[Node]) -> list[list[Any]] | None:
    """Takes the nodes of a graph with one call. Another device may round otherwise than the CPU."""
    *constants, call, _ = nodes
    op = find_operator(call.op)
    types = [value.type for node in nodes for value in node.results]
    if op is None or not all(isinstance(t, TensorType) and t.device == "cpu" for t in types):
        return None
    with private.real_tensors(), private.without_autocast():
        try:
            tensors = {node.results[0].name: _tensor(node) for node in constants}
            results = call_operator(op, [_argument(each, tensors) for each in call.arguments])
        except (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError):
            return None
        if len(results) != len(call.results) or not all(map(_fits, results, call.results)):
            return None
        return [result.flatten().tolist() for result in results]


def _tensor(node: Node) -> torch.Tensor:
    type_ = node.results[0].type
    assert isinstance(type_, TensorType)
    return torch.tensor(node.arguments[0], dtype=from_word(type_.dtype)).reshape(type_.shape)  # type: ignore[arg-type]


def _argument(term: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match term:
        case list():
            return [_argument(item, tensors) for item in term]
        case Value(name):
            return tensors[name]
        case Word(name):
            return from_word(name)
    return term


def _fits(result: object, value: Value) -> bool:
    if not isinstance(result, torch.Tensor) or result.is_complex():
        return False
    assert isinstance(value.type, TensorType)
    return (to_word(result.dtype).name, list(result.shape)) == (value.type.dtype, value.type.shape)
