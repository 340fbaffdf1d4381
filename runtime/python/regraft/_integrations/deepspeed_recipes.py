"""The optimizer and the scheduler of a DeepSpeed configuration, with DeepSpeed's defaults."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regraft._integrations.deepspeed_keys import AUTO, Keys
from regraft._support.errors import Error, first_line

_STAND_INS = {
    **dict.fromkeys(("lr", "eps", "weight_decay", "warmup_min_lr", "warmup_max_lr"), 0.1),
    **dict.fromkeys(("warmup_num_steps", "total_num_steps"), 10),
    "betas": (0.9, 0.9),
}
"""For the parameters that may be "auto", to try a recipe before the loop has chosen them."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    kind: Callable[..., Any]
    parameters: Mapping[str, Any]

    def build(self, subject: object, chosen: Mapping[str, Any]) -> Any:
        """`subject` is an optimizer's parameters, or a scheduler's optimizer."""
        given = {k: chosen[k] if v == AUTO else v for k, v in self.parameters.items()}
        return self.kind(subject, **given)

    def __str__(self) -> str:
        shown = (f", {k}={'…' if v == AUTO else repr(v)}" for k, v in self.parameters.items())
        return f"{self.kind.__name__}(…{''.join(shown)})"


def optimizer_recipe(keys: Keys) -> Recipe | None:
    if (name := keys.take("optimizer.type", lambda value: isinstance(value, str))) is None:
        return None
    given = keys.section("optimizer.params")
    if isinstance(given.get("betas"), list):
        given["betas"] = tuple(given["betas"])
    if name.lower() in ("adam", "adamw"):
        recipe = _adam(name.lower(), given, keys)
    else:  # DeepSpeed's Muon is its own, and it takes any other from PyTorch
        kind = getattr(torch.optim, {"adagrad": "Adagrad"}.get(name.lower(), name), None)
        if not isinstance(kind, type) or name in ("Muon", "LBFGS", "SparseAdam", "Optimizer"):
            raise _unknown(keys, "optimizer", name)
        recipe = Recipe(kind, given)
    return _tried(recipe, [torch.zeros(1, device="cpu")], "optimizer", keys)


def _adam(name: str, given: dict[str, Any], keys: Keys) -> Recipe:
    """DeepSpeed's Adam decouples the decay unless it is told not to, and by default has none."""
    is_decoupled = given.pop("adam_w_mode", True) or name == "adamw"
    if not given.pop("torch_adam", False):
        given.setdefault("weight_decay", 0.0)
    given.pop("set_grad_none", None)
    for key in ("bias_correction", "fp32_optimizer_states"):
        if not given.pop(key, True):
            raise keys.error(f"optimizer.params.{key} cannot be false in PyTorch's Adam: remove it")
    return Recipe(torch.optim.AdamW if is_decoupled else torch.optim.Adam, given)


def scheduler_recipe(keys: Keys) -> Recipe | None:
    if (name := keys.take("scheduler.type", lambda value: isinstance(value, str))) is None:
        return None
    own = {kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR)}
    kind = own.get(name) or getattr(torch.optim.lr_scheduler, name, None)
    if not isinstance(kind, type) or name in ("ReduceLROnPlateau", "LRScheduler"):
        raise _unknown(keys, "scheduler", name)
    recipe = Recipe(kind, keys.section("scheduler.params"))
    return _tried(recipe, torch.optim.Adam([torch.zeros(1, device="cpu")]), "scheduler", keys)


def _unknown(keys: Keys, section: str, name: str) -> Error:
    return keys.error(
        f"{section}.type cannot be {name}: build the {section} yourself, and remove the section"
    )


def _tried(recipe: Recipe, subject: object, section: str, keys: Keys) -> Recipe:
    for key, value in recipe.parameters.items():
        if value == AUTO and key not in _STAND_INS:
            raise keys.error(f'{section}.params.{key} cannot be "auto"')
    try:
        recipe.build(subject, _STAND_INS)
    except (TypeError, ValueError, IndexError, KeyError, RuntimeError) as error:
        raise keys.error(f"{section}.params do not fit: {first_line(error)}") from error
    return recipe


class _Warmup(LRScheduler, abc.ABC):
    """DeepSpeed starts to count after the first step, so the first two have the lowest rate."""

    def __init__(self, optimizer: Optimizer, steps: int, kind: str, counted: int) -> None:
        if type(steps) is not int or steps < 0 or kind not in ("log", "linear") or counted != -1:
            raise ValueError(
                'warmup_num_steps must be a count, warmup_type "log" or "linear", and '
                "last_batch_iteration -1"
            )
        self.steps, self.is_linear = max(steps, 2), kind == "linear"
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [self.rate(self.last_epoch - 1, float(base)) for base in self.base_lrs]

    @abc.abstractmethod
    def rate(self, count: int, base: float) -> float:
        """`base` is the optimizer's own."""

    def warmth(self, count: int) -> float:
        """From 0 to 1."""
        count = min(max(count, 0), self.steps)
        return count / self.steps if self.is_linear else min(math.log(count + 1, self.steps), 1)


class WarmupLR(_Warmup):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: float = 0.0,
        warmup_max_lr: float | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.low, self.high = warmup_min_lr, warmup_max_lr
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def rate(self, count: int, base: float) -> float:
        high = base if self.high is None else self.high
        return self.low + (high - self.low) * self.warmth(count)


class WarmupDecayLR(WarmupLR):
    def __init__(
        self, optimizer: Optimizer, total_num_steps: int, warmup_max_lr: float = 1e-3, **others: Any
    ) -> None:
        self.total = int(total_num_steps)
        super().__init__(optimizer, warmup_max_lr=warmup_max_lr, **others)

    def warmth(self, count: int) -> float:
        if count < self.steps:
            return super().warmth(count)
        return max(self.total - count, 0) / max(self.total - self.steps, 1)


class WarmupCosineLR(_Warmup):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 1e-4,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total = int(total_num_steps)
        self.first, self.last = float(warmup_min_ratio), float(cos_min_ratio)
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def rate(self, count: int, base: float) -> float:
        if count < self.steps:
            return 0.0 if count < 0 else base * (self.first + (1 - self.first) * self.warmth(count))
        done = min((count + 1 - self.steps) / max(self.total - self.steps, 1), 1)
        return base * max(self.last + (1 - self.last) * math.cos(done * math.pi / 2) ** 2, 0)
