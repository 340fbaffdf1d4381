"""Compares a graph's gradients under autograd, before and after rules of the forward stage."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeGuard

import torch

from regraft._cli.run_graph import Setup
from regraft._cli.run_inputs import Inputs, Place, with_strides
from regraft._compat import private
from regraft._compat.literals import from_term, from_word
from regraft._compat.signatures import call_operator, find_operator
from regraft._distributed.axes import Axes
from regraft._distributed.local_ranks import Results
from regraft._engine import evaluate
from regraft._fx.calls import target_of
from regraft._fx.derivatives import lacks_derivative
from regraft._ir.terms import Node, TensorType
from regraft._support.errors import first_line
from regraft._verify.compare import (
    REPLAYS,
    SHARE_OF_THE_LARGEST,
    Difference,
    compare,
    disturbed,
    is_inexact,
    magnitude,
    tolerance_of,
)

LEARNED = "learned"
"""The tag of a constant that takes a gradient, as it stands for an input."""

Change = Callable[[torch.Tensor], torch.Tensor]


class _Undifferentiable(Exception):
    pass


def compare_gradients(
    before: Sequence[Node], after: Sequence[Node], setup: Setup, own_tolerance: float | None
) -> Difference:
    """Only for the gradients that the original has, and only if its results are finite."""

    def difference(dense: bool) -> Difference:
        return _difference(
            _Forward(before, setup, dense), _Forward(after, setup, dense), own_tolerance
        )

    found = difference(dense=False)
    # Some of PyTorch's backward kernels, such as batch norm's, misread an operand with odd strides.
    return min(found, difference(dense=True)) if found.wrong else found


def _difference(
    original: "_Forward", rewritten: "_Forward", own_tolerance: float | None
) -> Difference:
    expected = _possible_gradients(original)
    if not expected or not original.stays_finite():
        return Difference()
    try:
        actual = rewritten.gradients(expected.keys())
    except _Undifferentiable as reason:
        return Difference.failure(f"the rewritten graph cannot be differentiated: {reason}")
    rounding = original.rounding()
    tolerance = max(rounding, own_tolerance or 0)

    @functools.cache
    def sensitivities() -> list[dict[str, float]]:
        return [graph.sensitivity(expected.keys(), rounding) for graph in (original, rewritten)]

    def at(name: str) -> Difference:
        def least_scale() -> float:
            moves = sum(by_name.get(name, 0) for by_name in sensitivities())
            largest = magnitude(expected.values())
            return max(2 * moves / tolerance, SHARE_OF_THE_LARGEST * largest, bool(own_tolerance))

        found = actual[name] if name in actual else torch.zeros_like(expected[name])
        key = f"the gradient of %{name}"
        return compare(key, expected[name], found, tolerance, least_scale, finite_only=True)

    return max(map(at, expected))


def _possible_gradients(graph: "_Forward") -> Results:
    """An operator may have no derivative for one operand, such as a running mean. If its backward
    fails otherwise, no model can be trained with that call."""
    names = graph.learned()
    with contextlib.suppress(_Undifferentiable):
        return graph.gradients(names)
    found: Results = {}
    for name in names:
        try:
            found |= graph.gradients([name])
        except _Undifferentiable as reason:
            if not lacks_derivative(reason):
                return {}
    return found


class _Forward:
    """A graph's forward, run call by call under autograd."""

    def __init__(self, nodes: Sequence[Node], setup: Setup, dense: bool) -> None:
        self._nodes = [node for node in nodes if not node.in_backward]
        self._setup, self._dense = setup, dense
        ops = filter(None, (find_operator(node.op) for node in self._nodes if "." in node.op))
        self._writes = any(private.schema(op).is_mutable for op in ops)

    def learned(self) -> list[str]:
        def is_learned(node: Node) -> bool:
            if node.op == "constant":
                return LEARNED in node.tags
            return node.op in ("param", "input") and "frozen" not in node.tags

        values = (node.results[0] for node in self._nodes if is_learned(node))
        return [
            value.name
            for value in values
            if isinstance(value.type, TensorType) and is_inexact(from_word(value.type.dtype))
        ]

    def rounding(self) -> float:
        """That of its narrowest type, as backward goes through them all."""
        types = (value.type for node in self._nodes for value in node.results)
        return max(tolerance_of(from_word(t.dtype)) for t in types if isinstance(t, TensorType))

    def stays_finite(self) -> bool:
        """At its ends. An infinity on the way may be meant, as in a mask."""
        sources = self._sources()
        ends = [sources[name].clone() for name in self.learned()]
        ends += filter(_is_float, self._run(sources, lambda tensor: tensor))
        return all(tensor.isfinite().all() for tensor in ends)

    def gradients(self, names: Collection[str], change: Change = lambda tensor: tensor) -> Results:
        """Of those among the named sources that it has. `change` is applied to every float."""
        sources = self._sources()
        leaves = {name: sources[name].requires_grad_() for name in names if name in sources}
        generator = torch.Generator().manual_seed(self._setup.seed)
        try:
            outputs = [t for t in self._run(sources, change) if _is_float(t)]
            tangents = [torch.rand(t.shape, generator=generator, dtype=t.dtype) for t in outputs]
            reached = [i for i, output in enumerate(outputs) if output.requires_grad]
            if reached:
                torch.autograd.backward(
                    [outputs[i] for i in reached], [2 * tangents[i] - 1 for i in reached]
                )
        except Exception as error:  # a kernel in Python may raise anything
            raise _Undifferentiable(first_line(error)) from None
        return {
            name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
            for name, leaf in leaves.items()
        }

    def sensitivity(self, names: Collection[str], share: float) -> dict[str, float]:
        """How far each gradient moves when every number on the way is off by up to this share of
        itself. That is far at a kink, such as `relu`'s at 0, where either slope is right."""
        generator = torch.Generator().manual_seed(0)
        disturb = functools.partial(disturbed, share=share, generator=generator)
        moves: dict[str, float] = {}
        with contextlib.suppress(_Undifferentiable):
            exact = self.gradients(names, torch.clone)
            for _ in range(REPLAYS):
                for name, other in self.gradients(names, disturb).items():
                    moves[name] = max(moves.get(name, 0), magnitude([other - exact[name]]))
        return moves

    def _sources(self) -> dict[str, Any]:
        setup = self._setup
        inputs = Inputs(
            self._nodes, setup.given, setup.sizes, setup.seed, Place(0, Axes.unnamed(1), "")
        )
        given = iter(inputs.of_phase(backward=False))
        sources = {
            node.results[0].name: _constant(node) if node.op == "constant" else next(given)
            for node in self._nodes
            if node.op in ("param", "input", "constant")
        }
        return {
            name: s.contiguous() if self._dense and _is_float(s) else s
            for name, s in sources.items()
        }

    def _run(self, sources: dict[str, Any], change: Change) -> list[Any]:
        def entered(content: Any) -> Any:
            if not _is_float(content):
                return content
            return change(content.clone() if self._writes and content.is_leaf else content)

        values = {name: entered(content) for name, content in sources.items()}
        torch.default_generator.manual_seed(self._setup.seed)
        for node in self._nodes:
            if node.op in ("param", "input", "constant") or node.op.startswith("device."):
                continue
            arguments = from_term(node.arguments, lambda value: values[value.name])
            if node.op == "return":
                return list(arguments[0])
            results = [change(r) if _is_float(r) else r for r in _call(node.op, arguments)]
            values.update(zip((value.name for value in node.results), results, strict=True))
        return []


def _is_float(content: object) -> TypeGuard[torch.Tensor]:
    return isinstance(content, torch.Tensor) and is_inexact(content.dtype)


def _call(name: str, arguments: list[Any]) -> list[Any]:
    if name.startswith("sym."):
        function: Any = target_of(name)
        return [function(*arguments)]
    if op := find_operator(name):
        return call_operator(op, arguments)
    raise _Undifferentiable(f"PyTorch has no operator {name}")


def _constant(node: Node) -> Any:
    type = node.results[0].type
    if not isinstance(type, TensorType):
        return node.arguments[0]
    tensor = torch.tensor(node.arguments[0], dtype=from_word(type.dtype))
    tensor = tensor.view([evaluate(size, {}) for size in type.shape])
    if not isinstance(type.strides, list):
        return tensor
    return with_strides(tensor, [evaluate(stride, {}) for stride in type.strides])
