"""What DeepSpeed's engine did around each step, and how a loop of the user's own gets that."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from regraft._integrations.deepspeed_keys import AUTO
from regraft._integrations.deepspeed_recipes import Recipe
from regraft._model.optimizers import parameters_of
from regraft._support.errors import Error

Size = int | str | None
"""A count, `AUTO`, or None where the configuration is silent."""


@dataclasses.dataclass(frozen=True)
class Loop:
    place: str
    max_grad_norm: float | str
    """0 is for no clipping."""
    checks_overflow: bool
    """Whether, in bf16, a step is left out if its gradients are not finite."""
    bf16: bool
    batch: Size
    micro_batch: Size
    accumulation: Size
    drops_last: bool
    autocast: bool
    loss_scaling: tuple[str, ...]
    """The keys that would count if the loop chose f16."""
    optimizer: Recipe | None
    scheduler: Recipe | None

    def error(self, message: str) -> Error:
        return Error(f"{self.place}: error: {message}")

    def sizes(self, ranks: int) -> tuple[Size, Size]:
        """A rank's batch and the steps of an accumulation. Either may follow from the others."""
        total, micro, steps = self.batch, self.micro_batch, self.accumulation
        if steps is None and isinstance(total, int) and isinstance(micro, int):
            steps = max(total // (micro * ranks), 1)
        elif steps is None:
            steps = 1 if (total or micro) and AUTO not in (total, micro) else AUTO
        if micro is None and isinstance(total, int) and isinstance(steps, int):
            micro = max(total // (steps * ranks), 1)
        if isinstance(micro, int) and isinstance(steps, int):
            self.check_batch(micro, steps, ranks)
        return micro or AUTO, steps

    def check_batch(self, micro: int, steps: int, ranks: int) -> None:
        if isinstance(self.batch, int) and self.batch != micro * steps * ranks:
            raise self.error(
                f"train_batch_size is {self.batch}, but {ranks} ranks with {steps} batches of "
                f'{micro} take {micro * steps * ranks}: change one, or set it to "auto"'
            )

    def check_for_own_loop(self, ranks: int) -> None:
        """Raises for what only the loop's author can do."""
        _, steps = self.sizes(ranks)
        duties = {
            f"accumulate {steps} batches for each step, with each loss divided by {steps}, and "
            'set gradient_accumulation_steps to "auto"': steps not in (1, AUTO),
            f"build torch.optim.{self.optimizer}, and remove the section optimizer": self.optimizer,
            f"step a scheduler like {self.scheduler}, and remove the section scheduler": (
                self.scheduler
            ),
            "call the model under torch.autocast, and remove the section torch_autocast": (
                self.autocast
            ),
            "give the DataLoader drop_last=True, and remove dataloader_drop_last": self.drops_last,
        }
        if due := [duty for duty, is_due in duties.items() if is_due]:
            raise self.error(
                "regraft.compile does not run the training loop. Pass these arguments to "
                "regraft.Trainer, or in your own loop:" + "".join(f"\n  {duty}" for duty in due)
            )

    def guard_steps(self, model: nn.Module) -> None:
        """While the model lives, an optimizer of its parameters begins its steps as DeepSpeed's
        did. That one is yet to be built, so the hook is PyTorch's for all. It leaves the others
        alone."""
        limit = 0.0 if isinstance(self.max_grad_norm, str) else self.max_grad_norm
        skips, owner = self.checks_overflow and self.bf16, weakref.ref(model)
        stepping = weakref.WeakSet[Optimizer]()

        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            held = list(parameters_of(optimizer))
            if not _is_guarded(owner(), held):
                return None
            stepping.add(optimizer)
            if len(stepping) > 1 and _divide_gradients(stepping):
                raise self.error(
                    "DeepSpeed clips and checks the gradients of one optimizer, and this model "
                    "has several: give one optimizer all parameters, or leave out loop and do that "
                    "yourself"
                )
            prepare = functools.partial(_prepare_gradients, optimizer, held, limit, skips)
            if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
                return prepare()
            return args[:1], kwargs | {"closure": _followed_by(closure, prepare)}

        _loops[model] = self
        if limit or skips:
            weakref.finalize(model, register_optimizer_step_pre_hook(before_step).remove)


_loops: weakref.WeakKeyDictionary[nn.Module, Loop] = weakref.WeakKeyDictionary()
"""Of the models whose steps are guarded now."""


def loop_of(model: nn.Module) -> Loop | None:
    return _loops.get(model)


@contextlib.contextmanager
def unguarded(model: nn.Module) -> Iterator[None]:
    """For a trainer that does all that itself."""
    loop = _loops.pop(model, None)
    try:
        yield
    finally:
        if loop is not None:
            _loops[model] = loop


def _is_guarded(model: nn.Module | None, parameters: list[torch.Tensor]) -> bool:
    if model is None or model not in _loops:
        return False
    return not set(map(id, parameters)).isdisjoint(map(id, model.parameters()))


def _divide_gradients(optimizers: Iterable[Optimizer]) -> bool:
    """Whether none of them has all that there are, as one that wraps the others would."""
    held = [{id(p) for p in parameters_of(each) if p.grad is not None} for each in optimizers]
    return set().union(*held) not in held


def _followed_by(closure: Callable[[], Any], action: Callable[[], None]) -> Callable[[], Any]:
    def both() -> Any:
        loss = closure()
        action()
        return loss

    return both


def _prepare_gradients(
    optimizer: Optimizer, parameters: list[torch.Tensor], limit: float, skips: bool
) -> None:
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    if skips and not (norm.full_tensor() if isinstance(norm, DTensor) else norm).isfinite():
        optimizer.zero_grad()
    elif limit:
        scale = getattr(optimizer, "grad_scale", None)  # a fused step is still to divide by it
        nn.utils.clip_grads_with_norm_(
            parameters, limit * (1 if scale is None else float(scale)), norm
        )
