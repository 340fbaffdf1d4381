"""The state of PyTorch that changes what a call is traced to."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.backends import cuda, cudnn

from regraft._compat import private


@dataclass(frozen=True)
class Modes:
    records_gradients: bool
    autocasts: tuple[tuple[str, torch.dtype, bool], ...]
    others: tuple[object, ...]
    """Those that `entered` leaves as they are."""

    @classmethod
    def now(cls) -> "Modes":
        autocasts = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        )
        others = (
            torch.is_inference_mode_enabled(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            private.is_transformed(),
            *private.attention_priorities(),
            cuda.flash_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
            cuda.math_sdp_enabled(),
            cuda.cudnn_sdp_enabled(),
            cuda.fp16_bf16_reduction_math_sdp_allowed(),
            cudnn.enabled,
            torch.backends.mkldnn.enabled,
        )
        return cls(torch.is_grad_enabled(), autocasts, others)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.records_gradients))
            for own, present in zip(self.autocasts, self.now().autocasts, strict=True):
                if own != present:
                    stack.enter_context(torch.autocast(*own))
            yield
