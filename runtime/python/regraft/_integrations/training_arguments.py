"""Reconciles a DeepSpeed configuration with transformers' `TrainingArguments`."""

import copy
from typing import Any

from regraft._integrations.deepspeed_keys import AUTO
from regraft._integrations.deepspeed_loop import Loop


def arguments_under(loop: Loop, args: Any) -> Any:
    """A copy with the configuration's settings, which must not contradict the arguments' own."""
    micro, steps = loop.sizes(args.world_size)
    settings = {
        "max_grad_norm": ("gradient_clipping", loop.max_grad_norm),
        "per_device_train_batch_size": ("train_micro_batch_size_per_gpu", micro),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", steps),
        "dataloader_drop_last": ("dataloader_drop_last", loop.drops_last or AUTO),
    }
    args = copy.copy(args)
    for name, (key, value) in settings.items():
        if value == AUTO:
            continue
        if getattr(args, name) not in (value, getattr(type(args), name)):
            raise loop.error(
                f"under DeepSpeed {key} is {value}, but the arguments have "
                f'{name}={getattr(args, name)}: leave that out, or set {key} to "auto"'
            )
        setattr(args, name, value)
    sizes = args.per_device_train_batch_size, args.gradient_accumulation_steps, args.world_size
    loop.check_batch(*sizes)
    if loop.autocast and not args.bf16:
        raise loop.error("torch_autocast is enabled, so give the arguments bf16=True")
    if loop.loss_scaling and args.fp16:
        raise loop.error(
            f"fp16=True scales the loss as PyTorch does, so remove {', '.join(loop.loss_scaling)}"
        )
    return args


def chosen_by(args: Any) -> dict[str, Any]:
    """What "auto" stands for."""
    return {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
        "warmup_min_lr": 0.0,
        "warmup_max_lr": args.learning_rate,
    }


def refuse_twice(loop: Loop, section: str, given: object) -> None:
    if given and getattr(loop, section):
        raise loop.error(f"the Trainer is given another {section}: remove that, or the section")
