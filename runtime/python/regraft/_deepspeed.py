"""Reads a DeepSpeed configuration as rule sets and options."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from regraft._errors import Error
from regraft._files import read_input

_STAGES = {0: "ddp", 1: "zero1", 2: "zero2", 3: "zero3"}
_DTYPES = {"fp32": "f32", "bf16": "bf16", "bfp16": "bf16"}
_OFFLOADS = {"offload_optimizer": "offload_optimizer", "offload_param": "offload_parameters"}
_COMPILED_OFFLOADS = {
    "offload_activation": "offload_activations",
    "offload_opt_states": "offload_optimizer",
    "offload_parameters": "offload_parameters",
}
_BYTES_PER_ELEMENT = 4


def from_deepspeed_config(config: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Any]:
    """The `rules` and `options` for `regraft.compile`. A warning names each key that they do not
    honour. "auto" leaves a choice to regraft or to the training loop."""
    place = "the DeepSpeed configuration" if isinstance(config, Mapping) else os.fspath(config)
    left = dict(_settings(config if isinstance(config, Mapping) else _read(place)))

    def take(key: str, allowed: Any, otherwise: Any) -> Any:
        value = left.pop(key, otherwise)
        if value is not otherwise and not allowed(value):
            raise Error(f"{place}: error: {key} cannot be {json.dumps(value)}")
        return value

    def switch(key: str, otherwise: bool) -> bool:
        return bool(take(key, lambda value: isinstance(value, bool), otherwise))

    stage = take("zero_optimization.stage", lambda value: value in [*_STAGES], 0)
    overlap = switch("zero_optimization.overlap_comm", True)
    rules = [_STAGES[stage], *(["schedule"] if overlap else ["keep_gathered", "bucket"])]
    options: dict[str, object] = {}
    if stage == 3:
        key = "zero_optimization.stage3_param_persistence_threshold"
        count = take(key, lambda value: isinstance(value, int | float) and 0 <= value < 1e18, None)
        options |= {} if count is None else {"min_shard_bytes": _BYTES_PER_ELEMENT * int(count)}
    if switch("bf16.enabled", False) | switch("bfloat16.enabled", False):
        rules.append("mixed_precision")
        if left.get("communication_data_type") in [*_DTYPES]:
            options["reduce_dtype"] = _DTYPES[left.pop("communication_data_type")]
    for section, name in _OFFLOADS.items():
        key = f"zero_optimization.{section}"
        device = take(f"{key}.device", lambda value: value in ("cpu", "nvme"), None)
        rules += [name] * (device is not None)
        if device == "nvme" and isinstance(left.get(f"{key}.nvme_path"), str):
            options["offload_dir"] = left.pop(f"{key}.nvme_path")
    rules += [
        name
        for key, name in _COMPILED_OFFLOADS.items()
        if switch(f"compile.{key}", False) and name not in rules
    ]
    switch("compile.deepcompile", True)  # regraft always compiles
    if left:
        warnings.warn(
            f"regraft does not honour these keys of {place}: {', '.join(left)}", stacklevel=2
        )
    return {"rules": rules, "options": options}


def _read(file: str) -> Mapping[str, Any]:
    try:
        config = json.loads(read_input(file)[1])
    except json.JSONDecodeError as error:
        raise Error(f"{file}:{error.lineno}:{error.colno}: error: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{file}: error: this is no JSON that can be read: {error}") from None
    if not isinstance(config, dict):
        raise Error(f"{file}: error: a DeepSpeed configuration is a JSON object")
    return config


def _settings(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By their dotted keys, without those that are "auto" or in a section that is switched off."""
    for key, value in section.items():
        if not isinstance(value, Mapping):
            yield from [] if value == "auto" and key != "stage" else [(prefix + key, value)]
        elif value.get("enabled") is not False and value.get("device") != "none":
            yield from _settings(value, f"{prefix}{key}.")
