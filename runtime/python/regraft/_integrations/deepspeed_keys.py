"""The keys of a DeepSpeed 0.19 configuration, and what becomes of those that nothing takes.

A key is passed over only if it is known to change neither weights nor losses. Any other is refused.
"""

import fnmatch
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from regraft._support.errors import Error
from regraft._support.files import read_input

AUTO = "auto"

# These sections are off unless they say that they are enabled.
_OPT_IN = """
    amp autotuning bf16 bfloat16 curriculum_learning data_efficiency eigenvalue elasticity
    expert_parallel fp16 hybrid_engine progressive_layer_drop quantize_training shared_parameters
    torch_autocast
""".split()  # noqa: SIM905

# Speed, memory, logging, and DeepSpeed's own checks and checkpoints.
_HARMLESS = {
    "": """
        activation_checkpointing.* aio.* checkpoint.* comet.* comms_logger.* compile.* csv_monitor.*
        datastates.* disable_allgather dump_state flops_profiler.* gradient_predivide_factor
        graph_harvesting hybrid_engine.* log_level memory_breakdown nebula.* optimizer.legacy_fusion
        prescale_gradients sparse_gradients steps_per_print tensorboard.* timers.* vocabulary_size
        wall_clock_breakdown wandb.* zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
        bf*16.immediate_grad_update data_parallel_size seq_parallel_communication_data_type
        tensor_parallel.tp_overlap_comm use_data_before_expert_parallelism
    """,
    "zero_optimization.": """
        allgather_* contiguous_gradients cpu_offload_use_pin_memory elastic_checkpoint
        enable_sanity_checks gather_16bit_weights_on_model_save ignore_unused_parameters
        leaf_module.* legacy_stage1 load_from_fp32_weights log_trace_cache_warnings
        max_live_parameters max_reuse_distance memory_efficient_linear mics_*
        module_granularity_threshold offload_optimizer.* offload_param.*
        override_module_apply *_persistence_threshold pipeline_loading_checkpoint *_bucket_size
        reduce_scatter round_robin_gradients save_muon_momentum_buffer_in_memory stage3_*
        sub_group_size use_all_reduce_for_fetch_params use_multi_rank_bucket_allreduce
        zero_hpz_partition_size
    """,
}

# With one of these values a key asks for nothing that regraft does not do anyway.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "bf*16.bf16_*": (False,),
    "data_types.*": ("fp32", "float32", "float"),
    "gradient_allreduce_op": ("mean",),
    "managed_gradient_accumulation": (True,),
    "sequence_parallel_size": (1,),
    "tensor_parallel.autotp_size": (0, 1),
    "tensor_parallel.tp*.tp_size": (1,),
    "zero_optimization.zero_quantized_*": (False,),
}

_REMEDIES = {
    "amp.*": "Use bf16 in the place of Apex.",
    "autotuning.* elasticity.*": "Set the batch sizes, and remove the section.",
    "bf*16.bf16_*": "Remove it to keep f32, or call model.bfloat16() to have all in bf16.",
    "communication_data_type": "Choose fp32 or bf16.",
    "compression_training.* eigenvalue.* quantize_training.* weight_quantization.*": (
        "Compress or quantize in the model itself, and remove the section."
    ),
    "curriculum_learning.* data_efficiency.*": "Do so in your data loader, and remove the section.",
    "data_types.*": "Gradients and buffers keep the model's dtypes: cast the model, and remove it.",
    "expert_parallel.* pipeline.*": "Remove the section, as regraft has no such parallelism.",
    "fp16.*": (
        "Use bf16, or remove the section and scale the loss as PyTorch does: with Trainer's "
        "fp16=True, or with autocast and a GradScaler."
    ),
    "gradient_allreduce_op": "Multiply the loss by the number of ranks, and remove it.",
    "managed_gradient_accumulation": (
        'Accumulate in your loop, remove it, and set gradient_accumulation_steps to "auto".'
    ),
    "progressive_layer_drop.* sparse_attention.*": "Do so in the model, and remove the section.",
    "sequence_parallel_size tensor_parallel.*": (
        "Give regraft.compile a mesh and the set tensor_parallel or sequence_parallel, and "
        "remove it."
    ),
    "torch_autocast.*": "Call the model under torch.autocast, and remove the section.",
    "zero_optimization.zenflow.*": "Remove the section, and each step updates all weights.",
    "zero_optimization.zero_quantized_* zero_optimization.zeropp_loco_param.*": (
        "Remove it, and the ranks send their tensors unquantized."
    ),
    "*": "It is no key that regraft knows: correct it or remove it.",
}


class Keys:
    """A configuration by its dotted keys, without the sections that are switched off."""

    def __init__(self, config: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        self.place = (
            "the DeepSpeed configuration" if isinstance(config, Mapping) else os.fspath(config)
        )
        self._left = dict(_flatten(config if isinstance(config, Mapping) else _read(self.place)))

    def error(self, message: str) -> Error:
        return Error(f"{self.place}: error: {message}")

    def take(self, key: str, allowed: Callable[[Any], bool], otherwise: Any = None) -> Any:
        """It may also be `AUTO`."""
        if key not in self._left:
            return otherwise
        if (value := self._left.pop(key)) != AUTO and not allowed(value):
            raise self.error(f"{key} cannot be {json.dumps(value, default=repr)}")
        return value

    def switch(self, key: str, otherwise: bool = False) -> bool:
        value = self.take(key, lambda value: isinstance(value, bool), otherwise)
        return otherwise if value == AUTO else bool(value)

    def take_if(self, key: str, *values: object) -> Any:
        """Any other value is left."""
        return self._left.pop(key) if key in self._left and self._left[key] in values else None

    def section(self, name: str) -> dict[str, Any]:
        keys = [key for key in self._left if key.startswith(f"{name}.")]
        return {key.removeprefix(f"{name}."): self._left.pop(key) for key in keys}

    def harmless_rest(self) -> list[str]:
        """Raises if any other key is left."""
        harmless = [start + key for start, keys in _HARMLESS.items() for key in keys.split()]
        left = {
            key: value
            for key, value in self._left.items()
            if value != AUTO
            and not any(_matches(key, [p]) and value in same for p, same in _NEUTRAL.items())
        }
        refused: dict[str, str] = {}
        for key in left:
            if not _matches(key, harmless):
                remedy = next(r for keys, r in _REMEDIES.items() if _matches(key, keys.split()))
                refused.setdefault(remedy, key)
        if refused:
            lines = (f"{key} cannot be honoured. {why}" for why, key in refused.items())
            raise Error("\n".join(str(self.error(line)) for line in lines))
        return list(left)


def _matches(key: str, patterns: list[str]) -> bool:
    """The pattern for a section's keys also matches the section itself."""
    return any(fnmatch.fnmatchcase(name, p) for p in patterns for name in (key, f"{key}."))


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if not isinstance(value, Mapping):
            yield from [] if value is None else [(f"{prefix}{key}", value)]
        elif key in ("zenflow", "sparse_attention") and not value:  # on, with its defaults
            yield f"{prefix}{key}", value
        elif _is_on(key, value):
            yield from _flatten(value, f"{prefix}{key}.")


def _is_on(key: str, section: Mapping[str, Any]) -> bool:
    if isinstance(section.get("shared_parameters"), Mapping):  # a method of compression
        return _is_on("shared_parameters", section["shared_parameters"])
    return (
        section.get("enabled", key not in _OPT_IN) is not False and section.get("device") != "none"
    )


def _read(file: str) -> Mapping[str, Any]:
    def without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise Error(f"{file}: error: {max(keys, key=keys.count)} is given twice")
        return dict(pairs)

    try:
        config = json.loads(read_input(file)[1], object_pairs_hook=without_twins)
    except json.JSONDecodeError as error:
        raise Error(f"{file}:{error.lineno}:{error.colno}: error: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{file}: error: this is no JSON that can be read: {error}") from None
    if not isinstance(config, dict):
        raise Error(f"{file}: error: a DeepSpeed configuration is a JSON object")
    return config
