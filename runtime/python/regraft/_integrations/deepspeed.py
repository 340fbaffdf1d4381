"""Reads a DeepSpeed configuration as rule sets, options and the settings of a training loop."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from regraft._integrations.deepspeed_keys import AUTO, Keys
from regraft._integrations.deepspeed_loop import Loop
from regraft._integrations.deepspeed_recipes import optimizer_recipe, scheduler_recipe

_STAGES = {0: "ddp", 1: "zero1", 2: "zero2", 3: "zero3"}
_DTYPES = {"fp32": "f32", "bf16": "bf16", "bfp16": "bf16"}
_BF16 = ("bf16", "bfloat16", "torch.bfloat16")
_OFFLOADS = {"offload_optimizer": "offload_optimizer", "offload_param": "offload_parameters"}
_OFFLOAD_SWITCHES = {
    "zero_optimization.cpu_offload": "offload_optimizer",
    "zero_optimization.cpu_offload_param": "offload_parameters",
    "compile.offload_activation": "offload_activations",
    "compile.offload_opt_states": "offload_optimizer",
    "compile.offload_parameters": "offload_parameters",
}
_BYTES_PER_ELEMENT = 4
_DEFAULT_CLIPPING = 1.0


def from_deepspeed_config(config: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Any]:
    """The `rules`, `options` and `loop` for `regraft.compile` or `regraft.Trainer`.

    A key that changes the result is honoured or refused. A warning names those that are passed
    over. "auto" leaves a choice to regraft or to the training loop.
    """
    keys = Keys(config)
    stage = keys.take("zero_optimization.stage", lambda value: value in [*_STAGES], 0)
    if stage == AUTO:
        raise keys.error('zero_optimization.stage cannot be "auto"')
    overlap = keys.switch("zero_optimization.overlap_comm", True)
    rules = [_STAGES[stage], *(["schedule"] if overlap else ["keep_gathered", "bucket"])]
    options: dict[str, object] = {}
    if stage == 3:
        count = keys.take("zero_optimization.stage3_param_persistence_threshold", _is_amount, AUTO)
        options |= {} if count == AUTO else {"min_shard_bytes": _BYTES_PER_ELEMENT * int(count)}
    if bf16 := keys.switch("bf16.enabled") | keys.switch("bfloat16.enabled"):
        rules.append("mixed_precision")
        keys.take_if("data_types.param_dtype", *_BF16)
    if dtype := keys.take_if("communication_data_type", *_DTYPES, *map(str.upper, _DTYPES)):
        options["reduce_dtype"] = _DTYPES[dtype.lower()]
    rules += _offloads(keys, options)
    keys.switch("compile.deepcompile")  # regraft always compiles
    loop = _loop(keys, stage, bf16)
    if passed := keys.harmless_rest():
        warnings.warn(
            f"regraft passes over these keys of {keys.place}, which do not change the result: "
            + ", ".join(passed),
            stacklevel=2,
        )
    return {"rules": rules, "options": options, "loop": loop}


def _offloads(keys: Keys, options: dict[str, object]) -> list[str]:
    sets = []
    for section, name in _OFFLOADS.items():
        key = f"zero_optimization.{section}"
        device = keys.take(f"{key}.device", lambda value: value in ("cpu", "nvme"))
        sets += [name] * (device in ("cpu", "nvme"))
        if device == "nvme":
            options["offload_dir"] = _nvme_path(keys, key)
    sets += [name for key, name in _OFFLOAD_SWITCHES.items() if keys.switch(key)]
    return list(dict.fromkeys(sets))


def _nvme_path(keys: Keys, section: str) -> str:
    if torch.cuda.is_available():  # then DeepSpeed trains there
        raise keys.error(
            f'{section}.device cannot be "nvme", as regraft offloads from a GPU to host memory '
            'only: choose "cpu"'
        )
    path: str = keys.take(f"{section}.nvme_path", lambda value: isinstance(value, str), AUTO)
    if path == AUTO:
        raise keys.error(f'{section}.device is "nvme", so give it an nvme_path')
    folder = Path(path).expanduser().absolute()
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise keys.error(f"{section}.nvme_path needs {nearest} to be a folder that can be written")
    return path


def _loop(keys: Keys, stage: int, bf16: bool) -> Loop:
    checks = [keys.switch(f"{name}.check_grad_overflow", True) for name in ("bf16", "bfloat16")]
    autocast = keys.take_if("torch_autocast.dtype", *_BF16) is not None
    # The loop chooses whether to train in f16, but could not scale the loss as these say.
    scaling = keys.section("fp16") if keys.take_if("fp16.enabled", AUTO) else {}
    return Loop(
        place=keys.place,
        max_grad_norm=keys.take("gradient_clipping", _is_amount, _DEFAULT_CLIPPING),
        checks_overflow=stage in (1, 2) and all(checks),
        bf16=bf16,
        batch=keys.take("train_batch_size", _is_count),
        micro_batch=keys.take("train_micro_batch_size_per_gpu", _is_count),
        accumulation=keys.take("gradient_accumulation_steps", _is_count),
        drops_last=keys.switch("dataloader_drop_last"),
        autocast=autocast and keys.switch("torch_autocast.enabled"),
        loss_scaling=tuple(f"fp16.{key}" for key, value in scaling.items() if value != AUTO),
        optimizer=optimizer_recipe(keys),
        scheduler=scheduler_recipe(keys),
    )


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e18


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
