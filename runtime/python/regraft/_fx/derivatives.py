"""Finds where operators pass their gradients, by differentiating them on fake tensors."""

import contextlib
import functools
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from regraft._compat import private
from regraft._compat.literals import from_word
from regraft._compat.signatures import call_operator, find_operator
from regraft._engine import evaluate
from regraft._ir.terms import Node, TensorType, Value, Word, values_in

# Stands for every symbol, as the traced sizes would gain guards. It has many divisors.
_ANY_SIZE = 960
_NO_DERIVATIVE = re.compile(
    "derivative for .* is not implemented|not differentiable|no autograd formula"
)


@dataclass(frozen=True)
class Derivatives:
    """What the engine needs to refuse a firing that changes where gradients go."""

    learned: set[str]
    """The names of the parameters and inputs that take a gradient."""

    def receivers(self, call: Node, result: int) -> list[int]:
        """The positions of the operands to which that result passes its gradient."""
        operands = list(values_in(call.arguments))
        candidates = tuple(i for i, operand in enumerate(operands) if _is_inexact(operand))
        if not candidates or not _is_inexact(call.results[result]):
            return []
        op = find_operator(call.op)
        if op is None:
            return list(candidates)
        arguments = _outlined(call.arguments, iter(_examples(operands, candidates)))
        # Another operator may yet be given a derivative.
        find = _remembered_receivers if op.namespace == "aten" else _receivers
        return find(op, arguments, result, candidates)


def lacks_derivative(error: Exception) -> bool:
    """Whether that is what PyTorch's error says."""
    return bool(_NO_DERIVATIVE.search(str(error)))


@dataclass(frozen=True)
class _Tensor:
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def _is_inexact(value: Value) -> bool:
    if not isinstance(value.type, TensorType):
        return False
    dtype: torch.dtype = from_word(value.type.dtype)
    return dtype.is_floating_point or dtype.is_complex


def _examples(operands: list[Value], inexact: Collection[int]) -> list[object]:
    """A stand-in for each. Floats of several widths, which only autocast may allow, get one."""
    sizes: defaultdict[str, int] = defaultdict(lambda: _ANY_SIZE)
    mixed = len({getattr(operands[i].type, "dtype", None) for i in inexact}) > 1

    def example(position: int, operand: Value) -> object:
        match operand.type:
            case TensorType(name, shape):
                dtype = from_word(name)
                dtype = torch.float32 if mixed and dtype.is_floating_point else dtype
                return _Tensor(position, dtype, tuple(evaluate(size, sizes) for size in shape))
            case Word("int", [size]):
                return evaluate(size, sizes)
            case Word(kind):
                return {"float": 0.5, "bool": True}.get(kind, 1)
        return None

    return [example(*pair) for pair in enumerate(operands)]


def _outlined(term: Any, examples: Iterator[object]) -> Any:
    """Hashable, and on the CPU."""
    match term:
        case list():
            return tuple(_outlined(item, examples) for item in term)
        case Value():
            return next(examples)
        case Word(name):
            word = from_word(name)
            return torch.device("cpu") if isinstance(word, torch.device) else word
    return term


def _receivers(
    op: private.Operator, arguments: tuple[Any, ...], result: int, candidates: tuple[int, ...]
) -> list[int]:
    """A call that cannot be tried is taken to pass its gradient on."""
    try:
        return _differentiate(op, arguments, result, candidates)
    except Exception as error:  # a kernel in Python may raise anything
        if len(candidates) > 1:
            return [i for i in candidates if _receivers(op, arguments, result, (i,))]
        return [] if lacks_derivative(error) else list(candidates)


_remembered_receivers = functools.lru_cache(4096)(_receivers)


def _differentiate(
    op: private.Operator, arguments: tuple[Any, ...], result: int, candidates: tuple[int, ...]
) -> list[int]:
    leaves: dict[int, torch.Tensor] = {}

    def made(term: Any) -> Any:
        if not isinstance(term, _Tensor):
            return list(map(made, term)) if isinstance(term, tuple) else term
        tensor = torch.empty(term.shape, dtype=term.dtype, device="cpu")
        if term.position in candidates:
            leaves[term.position] = tensor.requires_grad_()
        return tensor.clone()  # the call may write it

    with (
        private.FakeTensorMode(),
        torch.inference_mode(False),
        torch.enable_grad(),
        # The model may be compiled inside a checkpoint, which must not see these.
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        warnings.catch_warnings(action="ignore"),
        _without_logged_failures(),
    ):
        output = call_operator(op, made(arguments))[result]
        if not output.requires_grad:
            return []
        # A step, such as `round`, gives zeros whatever the tangent. Only ATen's derivatives are
        # sure to show that, as they can all be recorded.
        recorded = op.namespace == "aten"
        tangent = torch.empty_like(output, requires_grad=recorded)
        gradients = torch.autograd.grad(
            output, list(leaves.values()), tangent, create_graph=recorded, allow_unused=True
        )
    return [
        position
        for position, gradient in zip(leaves, gradients, strict=True)
        if gradient is not None and (gradient.requires_grad or not recorded)
    ]


@contextlib.contextmanager
def _without_logged_failures() -> Iterator[None]:
    """Fake tensors log a call that fails, as one may whose sizes must add up."""
    logger = logging.getLogger(private.FakeTensorMode.__module__)
    logger.addFilter(mute := lambda _: False)
    try:
        yield
    finally:
        logger.removeFilter(mute)
