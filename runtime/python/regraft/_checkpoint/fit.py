"""Matches a folder's tensors with a model's, and refuses a folder that does not fit.

Each stored tensor must reach the model with its meaning, unless the model has no use for it: a
constant that older versions saved, or the head for another task.
"""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from regraft._checkpoint.experts import with_stacks
from regraft._checkpoint.initialise import is_adapter
from regraft._checkpoint.stored import Folder, Stored
from regraft._model.state import State, adapter_folder, adapters_of, state_of, untied

_PEFT_PARTS = re.compile(
    r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.\w+)\."
)
_OLD_NAMES = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
    ".mlp.": ".block_sparse_moe.",
}
_IN_A_LAYER = re.compile(r"(^|\.)\d+\.")
_CONSTANT = re.compile(r"(^|\.)(rotary_emb\.inv_freq|position_ids|masked_bias)$")
_CAUSAL_MASK = re.compile(r"(^|\.)(attn|attention)\.bias$")
# These settings of an adapter show in its tensors, or do not bear on what it computes from them.
_HARMLESS_SETTING = re.compile(
    r"r|rank_pattern|target_.*|.*_modules|modules_to_save|layers_.*|.*dropout|init_.*|.*_config"
    r"|inference_mode|base_model_name_or_path|revision|task_type|auto_mapping|peft_version"
)
_CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga")
_MOST_NAMED = 4
_COMPARED_AT_ONCE = 2**24


@dataclasses.dataclass
class Fit:
    sources: dict[int, Any] = dataclasses.field(default_factory=dict)
    """By the id of the model's tensor, something that its rows can be read from."""
    computed: State = dataclasses.field(default_factory=dict)
    """Entries of `state_dict` that are no parameter or buffer, such as a module's extra state."""
    remarks: list[str] = dataclasses.field(default_factory=list)
    """For the user, once it is loaded."""


def fit(model: nn.Module, folder: Folder) -> Fit:
    adapters = adapters_of(model)
    places = _adapter_places(model, adapters, folder) if adapters else {}
    is_meta = any(parameter.is_meta for parameter in model.parameters())
    if places and is_meta and not folder.has_weights():
        raise folder.error("this is an adapter, so load the base model first")
    found = Fit() if places and not is_meta else _fit_weights(model, folder, bool(places))
    for name, place in places.items():
        found.sources |= _fit_adapter(model, name, adapters[name], place)
    return found


def _fit_weights(model: nn.Module, folder: Folder, takes_adapter: bool) -> Fit:
    if not takes_adapter and folder.adapter():
        raise folder.error(
            "there is an adapter, which the model has no place for: add one with "
            "peft.get_peft_model, and load its base model and then this folder. To load only the "
            'weights beside it, pass ignore=["base_model.*"]'
        )
    state, prefix = state_of(model), _prefix(model)
    wanted = {key for name in state for key in _spellings(name, prefix)}
    stored = with_stacks(folder.weights(), wanted.__contains__, folder)
    spelt = ((name, _spelling(name, prefix, stored)) for name in state)
    keys = {name: key for name, key in spelt if key is not None}
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    pairs = [(key, state[name]) for name, key in keys.items() if id(state[name]) in own]
    found = Fit(_sources(pairs, stored, folder))
    found.computed = {n: stored[key][...] for n, key in keys.items() if id(state[n]) not in own}

    absent = [
        name
        for name, tensor in untied(state).items()
        if id(tensor) in own and id(tensor) not in found.sources and not is_adapter(name)
    ]
    absent = _unexcused(absent, model, "missing", r"\.num_batches_tracked$")
    # A new head is usual. A missing layer means another model, or another layout of its weights.
    learnt = (n for n in absent if isinstance(state[n], nn.Parameter) or ".running_" in n)
    if layers := list(filter(_IN_A_LAYER.search, learnt) if keys else absent or state):
        raise folder.error(
            f"the weights there are not this model's: {_some(layers)} cannot be found"
        )
    for is_meta, fate in ((True, "will be as in a new model"), (False, "will stay unchanged")):
        if names := [name for name in absent if state[name].is_meta == is_meta]:
            found.remarks.append(f"{_some(names)} cannot be found, and {fate}")

    spare = _spare(model, stored, keys.values())
    heads = _other_heads(model, spare, stored, folder)
    _refuse_spare([key for key in spare if key not in heads], "the model", folder)
    if heads:
        found.remarks.append(f"{_some(heads)} will be left out, as the model has no such part")
    return found


def _prefix(model: nn.Module) -> str:
    """Where a transformers model keeps what its tasks share."""
    return f"{getattr(model, 'base_model_prefix', '')}."


def _spelling(name: str, prefix: str, stored: Stored) -> str | None:
    return next((key for key in _spellings(name, prefix) if key in stored), None)


def _spellings(name: str, prefix: str) -> Iterator[str]:
    """A checkpoint may be of the base model alone, or of the model before peft wrapped it."""
    yield name
    plain = _PEFT_PARTS.sub("", name)
    for spelt in (plain, *(plain.replace(new, old) for new, old in _OLD_NAMES.items())):
        yield from (spelt, spelt.removeprefix(prefix), prefix + spelt)


# What the model has no place for.


def _spare(model: nn.Module, stored: Stored, used: Iterable[str]) -> list[str]:
    """Without the constants, which the model computes for itself."""
    buffers = model.named_buffers(remove_duplicate=False)
    known = {*used, *(_spelling(name, _prefix(model), stored) for name, _ in buffers)}
    spare = [
        key
        for key, source in stored.items()
        if key not in known and not (_CAUSAL_MASK.search(key) and len(source.get_shape()) == 4)
    ]
    return _unexcused(spare, model, "unexpected", _CONSTANT.pattern)


def _unexcused(names: Sequence[str], model: nn.Module, kind: str, always: str) -> list[str]:
    """A transformers model lists what may be "missing" or "unexpected"."""
    lists = (getattr(part, f"_keys_to_ignore_on_load_{kind}", None) for part in model.modules())
    patterns = {always}.union(*filter(None, lists))
    return [name for name in names if not any(re.search(p, name) for p in patterns)]


def _other_heads(model: Any, spare: Sequence[str], stored: Stored, folder: Folder) -> list[str]:
    """The keys of parts that a transformers model has for some tasks, and this one has not."""
    prefix = _prefix(model)
    if not spare or not hasattr(model, "base_model_prefix"):
        return []
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    names = [_PEFT_PARTS.sub("", name).removeprefix(prefix) for name, _ in tensors]
    parts = {name.partition(".")[0] for name in names}
    owners = {name.rpartition(".")[0] for name in names}
    classes = {type(module).__name__ for module in model.modules()}
    written_by = folder.settings("config.json").get("architectures") or classes
    has_base = any(key.startswith(prefix) for key in stored)

    def is_head(key: str) -> bool:
        part = key.removeprefix(prefix).partition(".")[0]
        if has_base and not key.startswith(prefix):
            # Heads may share a name, but one more bias or layer means another form of this head.
            return part not in parts or not (
                key.rpartition(".")[0] in owners or _IN_A_LAYER.search(key)
            )
        return part not in parts and (part == "pooler" or classes.isdisjoint(written_by))

    return list(filter(is_head, spare))


def _refuse_spare(spare: Sequence[str], taker: str, folder: Folder) -> None:
    if spare:
        raise folder.error(
            f"{taker} has no place for {_some(spare)}: build it from the folder's configuration, "
            f'or leave them out on purpose with ignore=["{spare[0]}", …]'
        )


def _some(names: Sequence[str]) -> str:
    others = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {others} more" * (others > 0)


# One tensor.


def _sources(
    pairs: Iterable[tuple[str, torch.Tensor]], stored: Stored, folder: Folder
) -> dict[int, Any]:
    """From each key with the tensor that it fills."""
    keys: dict[int, str] = {}
    for key, tensor in pairs:
        if not _can_cast(key, tensor, stored, folder):
            raise folder.error(
                f"{key} is {stored[key].get_dtype()} there and {tensor.dtype} in the model, and a "
                "cast would change its meaning. If the folder is quantized, load the original "
                "weights, or dequantize it with transformers and save that"
            )
        if (shape := stored[key].get_shape()) != list(tensor.shape):
            raise folder.error(
                f"{key} has the shape {shape} there, but {list(tensor.shape)} in the model"
            )
        first = keys.setdefault(id(tensor), key)
        if first != key and not _are_equal(stored[first], stored[key], tensor.dtype):
            raise folder.error(
                f"{first} and {key} differ there, but are tied in the model: build it without "
                "the tie, as with tie_word_embeddings=False"
            )
    return {tensor: stored[key] for tensor, key in keys.items()}


def _can_cast(key: str, tensor: torch.Tensor, stored: Stored, folder: Folder) -> bool:
    """A cast may round, but it must not change what the numbers mean."""
    source = stored[key]
    if re.match(r"F[46]($|_)", source.get_dtype()):  # packed, with several numbers to a byte
        return False
    dtype = source[slice(0, 0) if min(source.get_shape(), default=0) else ...].dtype
    if dtype == tensor.dtype:
        return True
    if dtype.is_complex and not tensor.is_complex():
        return False
    if _is_wide(dtype) and _is_wide(tensor.dtype):
        return True
    if dtype.is_floating_point and _is_wide(tensor.dtype):  # fp8, which may be without a scale
        owner = key.removesuffix(key.rpartition(".")[2])
        has_scale = any(name.startswith(owner) and "scale" in name[len(owner) :] for name in stored)
        return not has_scale and not folder.settings("config.json").get("quantization_config")
    if isinstance(tensor, nn.Parameter):
        return False
    values: torch.Tensor = source[...]  # of a buffer, such as a mask or a count
    return values.to(tensor.dtype).to(dtype).equal(values)


def _is_wide(dtype: torch.dtype) -> bool:
    """Whether weights of this dtype never come with a scale."""
    return dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)


def _are_equal(one: Any, other: Any, dtype: torch.dtype) -> bool:
    rows, *rest = one.get_shape() or [0]
    step = _COMPARED_AT_ONCE // max(math.prod(rest), 1) + 1
    pieces: list[Any] = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    return all(
        torch.equal(*(side[piece].to(dtype).reshape(-1).view(torch.uint8) for side in (one, other)))
        for piece in pieces or [...]
    )


# Adapters.


def _adapter_places(model: Any, names: Iterable[str], folder: Folder) -> dict[str, Folder]:
    """peft saves each adapter but "default" in a subfolder. A lone one fills the active adapter."""
    below = {n: dataclasses.replace(folder, path=adapter_folder(folder.path, n)) for n in names}
    places = {name: place for name, place in below.items() if place.adapter()}
    if places.keys() <= {"default"}:
        return {model.active_adapter: folder} if folder.adapter() else {}
    return places


def _fit_adapter(model: Any, name: str, wanted: State, folder: Folder) -> dict[int, Any]:
    stored, state = folder.adapter(), state_of(model)
    if absent := [key for key in wanted if key not in stored]:
        raise folder.error(f"the adapter there has no {_some(absent)}")
    own = set(map(id, state.values()))
    if computed := [key for key, tensor in wanted.items() if id(tensor) not in own]:
        raise folder.error(
            f"peft computes {computed[0]} as it saves, so load this adapter with peft, before "
            "regraft.compile"
        )
    # The file may replace base weights too, such as embeddings, but not one side of a tie alone.
    kept = {id(tensor) for key, tensor in state.items() if key not in stored}
    places = {key: tensor for key, tensor in state.items() if id(tensor) not in kept} | wanted
    _refuse_spare([key for key in stored if key not in places], "the model's adapter", folder)
    sources = _sources(((key, places[key]) for key in stored), stored, folder)
    _check_settings(model.peft_config[name], folder)
    return sources


def _check_settings(config: Any, folder: Folder) -> None:
    """The same tensors mean another adapter under another `lora_alpha`, for one."""
    theirs = folder.settings("adapter_config.json")
    for key, value in config.to_dict().items():
        if key == "init_lora_weights":
            matters = any(_CHANGES_THE_BASE.match(str(v)) for v in (value, theirs.get(key)))
        else:
            matters = not _HARMLESS_SETTING.fullmatch(key)
        if matters and key in theirs:
            ours = json.loads(json.dumps(value, default=sorted))
            if ours != theirs[key] and (ours or theirs[key]):
                raise folder.error(
                    f"the adapter there has {key}={theirs[key]!r}, and the model's has {ours!r}: "
                    "build it with peft.PeftConfig.from_pretrained(folder)"
                )
