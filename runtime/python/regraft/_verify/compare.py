"""Compares the results of a graph before and after rewriting."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from regraft._compat.literals import to_word

# A few roundings of each type. Integers and truth values must be equal.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_OF_NARROWER_FLOATS = 0.25
SHARE_OF_THE_LARGEST = 0.01
"""A result that is zero but for rounding is measured against this much of the largest."""
REPLAYS = 16
"""Of a graph with disturbed numbers."""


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


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def tolerance_of(dtype: torch.dtype) -> float:
    return TOLERANCES.get(dtype.to_real(), _OF_NARROWER_FLOATS) if is_inexact(dtype) else 0


def disturbed(tensor: torch.Tensor, share: float, generator: torch.Generator) -> torch.Tensor:
    """With each number off by up to this share of itself. The second term stands for underflow."""
    if not is_inexact(tensor.dtype):
        return tensor
    draws = torch.rand(2, *tensor.shape, generator=generator, dtype=torch.float64) * 2 - 1
    wide = tensor if tensor.is_complex() else tensor.double()
    return (wide * (1 + share * draws[0]) + torch.finfo(tensor.dtype).tiny * draws[1]).to(
        tensor.dtype
    )


def compare(
    key: str,
    expected: torch.Tensor,
    actual: torch.Tensor,
    tolerance: float,
    least_scale: Callable[[], float],
    finite_only: bool = False,
) -> Difference:
    """The error is the largest difference over the largest expected magnitude. Where that is too
    much, the divisor is raised to `least_scale`."""
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return Difference.failure(f"{key} has become {_type(actual)}, and was {_type(expected)}")
    if torch.equal(expected, actual):
        return Difference()
    gaps = _gaps(expected, actual, finite_only)
    gap = gaps.max().item()
    if gap == 0:
        return Difference()
    index = tuple(map(int, torch.unravel_index(gaps.argmax(), gaps.shape))) if gaps.dim() else ()
    element = f"{key}{list(index) or ''}"
    detail = f"{element} has become {_number(actual[index])}, and was {_number(expected[index])}"
    dtype = to_word(expected.dtype).name
    if gap == math.inf:
        return Difference(True, gap, dtype, detail)
    scale = max(magnitude([expected]), torch.finfo(expected.dtype).tiny / tolerance)
    if gap > tolerance * scale:
        scale = max(scale, least_scale())
    detail += (
        f": an error of {gap / scale:.2g} on a scale of {scale:.3g}, where {tolerance:g} is allowed"
    )
    return Difference(gap > tolerance * scale, gap / scale, dtype, detail)


def _gaps(expected: torch.Tensor, actual: torch.Tensor, finite_only: bool) -> torch.Tensor:
    if not tolerance_of(expected.dtype):
        return torch.where(expected == actual, 0, math.inf)
    before, after = _reals(expected), _reals(actual)
    agree = (
        (before == after) | (before.isnan() & after.isnan()) | (~before.isfinite() & finite_only)
    )
    gaps = (before - after).abs().nan_to_num(math.inf, math.inf).masked_fill(agree, 0)
    if not expected.is_complex():
        return gaps
    # Kernels differ in which part of an infinite complex number is NaN.
    return gaps.amax(-1).masked_fill(~expected.isfinite() & ~actual.isfinite(), 0)


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _type(tensor: torch.Tensor) -> str:
    return f"{to_word(tensor.dtype).name}{list(tensor.shape)}"


def _number(element: torch.Tensor) -> str:
    rounded = element.dtype != torch.float64 and (
        element.is_floating_point() or element.is_complex()
    )
    return f"{element.item():.7g}" if rounded else str(element.item())
