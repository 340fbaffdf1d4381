"""What each kernel replaces, in the operators that transformers uses."""

import torch
from torch.nn import functional


def at_least_f32(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x, weight, eps):
    wide = at_least_f32(x)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def swiglu(gate, up):
    return functional.silu(gate) * up


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def cross_entropy(logits, targets, ignored):
    return functional.cross_entropy(
        at_least_f32(logits), targets, ignore_index=ignored, reduction="none"
    )


REFERENCES = {f.__name__: f for f in (rms_norm, swiglu, rotary, cross_entropy)}
