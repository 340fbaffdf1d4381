"""A constant as a call, for an FX graph that must not gain an attribute."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.types import Number

from regraft._compat.literals import from_word
from regraft._ir.terms import Node, TensorType
from regraft._support.errors import Error


@torch.library.custom_op("regraft::constant", mutates_args=())
def _constant(
    shape: Sequence[int], elements: Sequence[Number], *, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return torch.tensor(elements, dtype=dtype, device=device).reshape(shape).clone()


@_constant.register_fake
def _(shape: Sequence[int], elements: Sequence[Number], **options: Any) -> torch.Tensor:
    return torch.empty(shape, **options)


def constant_call(line: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    type_, elements = line.results[0].type, line.arguments[0]
    if not isinstance(type_, TensorType):
        raise Error("an FX graph cannot hold a constant that is no tensor")
    options = {"dtype": from_word(type_.dtype), "device": torch.device(type_.device)}
    if len({repr(element) for element in elements}) == 1:
        return torch.ops.aten.full.default, (type_.shape, elements[0]), options
    return torch.ops.regraft.constant.default, (type_.shape, elements), options
