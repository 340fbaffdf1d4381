"""Compares the results of a graph before and after rewriting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from regraft._literals import to_word

# A few roundings of each type. Integers and truth values must be equal.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_OF_NARROWER_FLOATS = 0.25


@dataclass(frozen=True, order=True)
class Difference:
    """The worst element. A wrong one is worse than any that is within its tolerance."""

    wrong: bool = False
    error: float = 0.0
    dtype: str = ""
    detail: str = ""

    @staticmethod
    def failure(detail: str) -> "Difference":
        return Difference(True, math.inf, "", detail)


def magnitude(tensors: Iterable[torch.Tensor]) -> float:
    """The largest finite one among their floating-point elements."""
    floats = [_reals(t) for t in tensors if t.numel() and (t.is_floating_point() or t.is_complex())]
    return max((t.nan_to_num(0, 0, 0).abs().max().item() for t in floats), default=0.0)


def compare(
    key: str, expected: torch.Tensor, actual: torch.Tensor, least_scale: float, own: float | None
) -> Difference:
    """The error is the largest difference, over the largest expected magnitude or `least_scale`.

    `own` is the tolerance of an approximate rule, which need not keep NaN and infinity.
    """
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return Difference.failure(f"{key} has become {_type(actual)}, and was {_type(expected)}")
    if torch.equal(expected, actual):
        return Difference()
    inexact = expected.is_floating_point() or expected.is_complex()
    if inexact:
        before, after = _reals(expected), _reals(actual)
        agree = (before == after) | (before.isnan() & after.isnan())
        if expected.is_complex():  # kernels differ in which part of an infinite number is NaN
            agree |= (~expected.isfinite() & ~actual.isfinite()).unsqueeze(-1)
        if own is not None:
            agree |= ~before.isfinite()
        gaps = (before - after).abs().nan_to_num(math.inf, math.inf).masked_fill(agree, 0)
        gaps /= max(magnitude([expected]), least_scale, torch.finfo(expected.dtype).tiny)
        tolerance = max(TOLERANCES.get(expected.dtype.to_real(), _OF_NARROWER_FLOATS), own or 0)
        gaps = gaps.amax(-1) if expected.is_complex() else gaps
    else:
        gaps, tolerance = torch.where(expected == actual, 0, math.inf), 0
    error = gaps.max().item()
    if error == 0:
        return Difference()
    index = (
        tuple(int(i) for i in torch.unravel_index(gaps.argmax(), gaps.shape)) if gaps.dim() else ()
    )
    element = f"{key}{list(index) or ''}"
    detail = f"{element} has become {_number(actual[index])}, and was {_number(expected[index])}"
    if math.isfinite(error):
        detail += f": an error of {error:.2g}, where {tolerance:g} is allowed"
    return Difference(error > tolerance, error, to_word(expected.dtype).name, detail)


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _type(tensor: torch.Tensor) -> str:
    return f"{to_word(tensor.dtype).name}{list(tensor.shape)}"


def _number(element: torch.Tensor) -> str:
    rounded = element.dtype != torch.float64 and (
        element.is_floating_point() or element.is_complex()
    )
    return f"{element.item():.7g}" if rounded else str(element.item())
