"""Runs transformers' `generate` on a compiled model.

Each token reads every weight once, so a graph of sharded weights would gain nothing. Where the
budget has room, they are gathered once, and each rank generates by itself, as the plain model does.
Where none is sharded, the rules may ask for graphs all the same.

Otherwise a rank that has finished goes on decoding, on a copy of its cache, while any other rank
still needs its part of the weights. Transformers' `synced_gpus` would lengthen the cache that it
returns, fail without one, and wait for ranks outside the mesh.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from regraft._compat import private
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.placement import is_spread, local_part, own_part
from regraft._model import modules
from regraft._model.state import checker_of
from regraft._support.errors import Error

_NEXT_TOKEN = CollectiveFingerprint("the question whether any rank generates another token")
_NEW_WEIGHTS = CollectiveFingerprint("the question whether any rank's weights have changed")

_last_call = threading.local()


def generating_together(base: Any) -> dict[str, Any]:
    """The methods for a subclass, if the class is one that generates."""
    if not hasattr(base, private.GOES_ON_METHOD):
        return {}

    @functools.wraps(base.prepare_inputs_for_generation)
    def prepare_inputs(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        _last_call.inputs = base.prepare_inputs_for_generation(model, *args, **kwargs)
        return _last_call.inputs

    @functools.wraps(base.generate)
    def generate(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        root = modules.root_of(model)
        if root is None or modules.is_generating(root) or _compiles_tokens(model):
            return base.generate(model, *args, **kwargs)
        with _generating(root):
            return base.generate(model, *args, **kwargs)

    own = {"generate": generate, "prepare_inputs_for_generation": prepare_inputs}
    return own | {private.GOES_ON_METHOD: _goes_on}


def _compiles_tokens(model: nn.Module) -> bool:
    """A part of a compiled model, as inside peft's wrapper, has no graphs of its own."""
    entry = modules.entry_of(model)
    return entry is not None and entry.compiles_tokens


@contextlib.contextmanager
def _generating(root: nn.Module) -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        whole = modules.entry_of(root).gather_all(root)
    names = {id(parameter): name for name, parameter in modules.stored_parameters(root)}
    copies = {key: weight for key, weight in (whole or {}).items() if id(weight) != key}
    versions = {key: private.version(weight) for key, weight in copies.items()}
    with modules.generating(root, whole):
        yield
    if written := [names[key] for key in copies if private.version(copies[key]) != versions[key]]:
        raise Error(
            f"generate has written {written[0]}, of which each rank had its own copy: change "
            "weights between its calls, or compile with memory_budget='min'"
        )


def is_outdated(model: nn.Module, whole: Mapping[int, torch.Tensor] | None) -> bool:
    """Whether these gathered weights differ from any rank's parts."""

    def differs(parameter: torch.Tensor, weight: torch.Tensor) -> bool:
        own = own_part(weight, parameter) if weight is not parameter else None
        return own is not None and not torch.equal(own, local_part(parameter).to(own))

    parameters = [parameter for _, parameter in private.named_parameters(model)]
    with private.as_plain_tensors():
        found = whole is None or any(differs(p, whole[id(p)]) for p in parameters)
    spread = list(filter(is_spread, parameters))
    return bool(checker_of(spread).announce(_NEW_WEIGHTS, [found])[0]) if spread else found


def _goes_on(model: Any, this_peer_finished: Any, *_: object, **__: object) -> bool:
    last = vars(_last_call).pop("inputs", None) if this_peer_finished else None
    if modules.has_whole_weights(model) or _compiles_tokens(model):
        return not this_peer_finished
    if not (spread := [p for _, p in private.named_parameters(model) if is_spread(p)]):
        return not this_peer_finished
    checker, step = checker_of(spread), None
    while checker.announce(_NEXT_TOKEN, [not this_peer_finished])[0] and this_peer_finished:
        step = step or _idle_step(model, last or {})
        model(**step)
    return not this_peer_finished


def _idle_step(model: Any, last: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs of one more token. Those of the prompt, such as images and masks, are left out."""
    ids = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    given = last[ids] if last.get(ids) is not None else last["inputs_embeds"]
    step = {key: value for key, value in last.items() if not isinstance(value, torch.Tensor)}
    if last.get("position_ids") is not None:
        step["position_ids"] = last["position_ids"][..., -1:]
    return copy.deepcopy(step) | {ids: given.new_zeros(len(given), 1, dtype=torch.long)}
