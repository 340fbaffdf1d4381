"""The fake implementations and the gradients of the operators in kernels/."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

import regraft._runtime  # noqa: F401 (it defines the operators)
from regraft._compat import private

_ops = torch.ops.regraft


def _dense_like(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


register_fake("regraft::rms_norm", _dense_like)
register_fake("regraft::swiglu", _dense_like)
register_fake("regraft::rotary", lambda x, *others: torch.empty_like(x))
register_fake("regraft::swiglu_backward", lambda dy, *others: (_dense_like(dy), _dense_like(dy)))
register_fake("regraft::cross_entropy_backward", lambda _, logits, *others: _dense_like(logits))
register_fake("regraft::unpack", lambda buffer, like, scale=1.0: list(map(_dense_like, like)))
register_fake("regraft::grouped_mm", lambda x, w, ends: x.new_empty(x.shape[0], w.shape[2]))
register_fake("regraft::linear_scan", _dense_like)
register_fake("regraft::linear_scan_backward", lambda dh, *_: (_dense_like(dh), _dense_like(dh)))


@register_fake("regraft::grouped_outer")
def _grouped_outer_fake(a: Tensor, b: Tensor, ends: Tensor, scale: float = 1.0) -> Tensor:
    return a.new_empty(ends.shape[0], a.shape[1], b.shape[1])


@register_fake("regraft::rms_norm_backward")
def _rms_norm_backward_fake(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, for_weight: bool
) -> tuple[Tensor, Tensor]:
    return _dense_like(x), weight.new_empty(weight.shape if for_weight else [0])


@register_fake("regraft::cross_entropy")
def _cross_entropy_fake(logits: Tensor, targets: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[:1], dtype=torch.float32)
    return losses, losses.new_empty(logits.shape[0], 2)


@register_fake("regraft::pack")
def _pack_fake(tensors: list[Tensor], parts: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    shapes = (tensor.shape or torch.Size([1]) for tensor in tensors)
    width = sum((shape[0] + parts - 1) // parts * shape[1:].numel() for shape in shapes)
    return tensors[0].new_empty(parts, width, dtype=dtype)


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.save_for_backward(*(given for given in inputs if isinstance(given, Tensor)))
    ctx.last = inputs[-1] if not isinstance(inputs[-1], Tensor) else None


def _rms_norm_gradients(ctx: Any, dy: Tensor) -> Any:
    trainable = ctx.needs_input_grad[1]
    dx, dweight = _ops.rms_norm_backward.default(dy, *ctx.saved_tensors, ctx.last, trainable)
    return dx, dweight if trainable else None, None


def _swiglu_gradients(ctx: Any, dy: Tensor) -> Any:
    return _ops.swiglu_backward.default(dy, *ctx.saved_tensors)


def _save_angles(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    """Only angles that are learned need x."""
    x, cos, sin, ctx.transposed = inputs
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def _rotary_gradients(ctx: Any, dy: Tensor) -> Any:
    x, cos, sin = ctx.saved_tensors
    dx = _ops.rotary.default(dy, cos, sin, not ctx.transposed)
    if x is None:
        return dx, None, None, None
    x, dy = x.to(cos.dtype), dy.to(cos.dtype)
    turned, other = (dy, x) if ctx.transposed else (x, dy)
    first, second = turned.tensor_split([turned.shape[-1] // 2], -1)
    dsin = other * torch.cat([-second, first], -1)
    return dx, (dy * x).sum_to_size(cos.shape), dsin.sum_to_size(sin.shape), None


def _save_statistics(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    logits, targets, *ctx.settings = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(logits, output[1], targets)


def _cross_entropy_gradients(ctx: Any, dlosses: Tensor, dstatistics: Tensor) -> Any:
    dlogits = _ops.cross_entropy_backward.default(dlosses, *ctx.saved_tensors, *ctx.settings)
    return dlogits, None, None, None


def _grouped_mm_gradients(ctx: Any, dy: Tensor) -> Any:
    """The weights' gradient lies in memory as they do, so that it can be sent with no copy."""
    x, weights, ends = ctx.saved_tensors
    dx = dweights = None
    if ctx.needs_input_grad[0]:
        dx = _ops.grouped_mm.default(dy, weights.mT, ends)
    if ctx.needs_input_grad[1] and weights.stride(2) == 1:
        dweights = _ops.grouped_outer.default(x, dy, ends)
    elif ctx.needs_input_grad[1]:
        dweights = _ops.grouped_outer.default(dy, x, ends).mT
    return dx, dweights, None


def _save_states(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, _, ctx.dim = inputs
    ctx.save_for_backward(a, output)


def _linear_scan_gradients(ctx: Any, dh: Tensor) -> Any:
    return *_ops.linear_scan_backward.default(dh, *ctx.saved_tensors, ctx.dim), None


private.register_gradients(_ops.grouped_mm.default, _grouped_mm_gradients, _save_inputs)
private.register_gradients(_ops.linear_scan.default, _linear_scan_gradients, _save_states)
private.register_gradients(_ops.rms_norm.default, _rms_norm_gradients, _save_inputs)
private.register_gradients(_ops.swiglu.default, _swiglu_gradients, _save_inputs)
private.register_gradients(_ops.rotary.default, _rotary_gradients, _save_angles)
private.register_gradients(_ops.cross_entropy.default, _cross_entropy_gradients, _save_statistics)
