"""Takes regraft's own arguments out of a trainer's, whichever base class comes first."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from regraft._config.rule_set import RuleSets
from regraft._integrations.deepspeed_loop import Loop, loop_of
from regraft._integrations.training_arguments import arguments_under
from regraft._support.errors import Error


@dataclasses.dataclass
class Settings:
    rules: RuleSets | None = None
    options: Mapping[str, object] | None = None
    mesh: DeviceMesh | None = None
    loop: Loop | None = None


def take_settings(
    trainer: Any, given: tuple[Any, ...], named: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Notes them on the trainer, and gives the arguments for the next class."""
    settings = vars(trainer).setdefault("_settings", Settings())
    had_loop = settings.loop is not None
    for field in dataclasses.fields(Settings):
        setattr(settings, field.name, named.pop(field.name, getattr(settings, field.name)))
    if isinstance(model := named.get("model", next(iter(given), None)), nn.Module):
        settings.loop = settings.loop or loop_of(model)

    def fitted(argument: Any) -> Any:
        if not isinstance(argument, transformers.TrainingArguments):
            return argument
        _check(argument)
        is_due = settings.loop is not None and not had_loop
        return arguments_under(settings.loop, argument) if is_due else argument

    return list(map(fitted, given)), {name: fitted(value) for name, value in named.items()}


def _check(args: Any) -> None:
    for setting in ("deepspeed", "fsdp", "torch_compile"):
        if getattr(args, setting):
            raise Error(f"regraft.Trainer takes the place of {setting}: leave that argument out")
    if args.n_gpu > 1:
        raise Error("regraft.Trainer needs one process for each GPU: start it with torchrun")


def taking_settings() -> type:
    """A base class that goes before a trainer which would refuse them."""

    class TakingSettings:
        def __init__(self, *given: Any, **named: Any) -> None:
            others, named = take_settings(self, given, named)
            super().__init__(*others, **named)

    return TakingSettings
