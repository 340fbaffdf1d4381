"""Lets the ranks of a sharded transformers model generate texts of different lengths.

A rank that has finished goes on decoding, on a copy of its cache, while any other rank still needs
its part of the weights. Transformers' `synced_gpus` would lengthen the cache that it returns, fail
without one, and wait for ranks outside the mesh.
"""

import copy
import functools
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from regraft._compat import private
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.placement import is_spread
from regraft._model.state import checker_of

_NEXT_TOKEN = CollectiveFingerprint("the question whether any rank generates another token")

_last_call = threading.local()


def generating_together(base: Any) -> dict[str, Any]:
    """The methods for a subclass, if the class is one that generates."""
    if not hasattr(base, private.GOES_ON_METHOD):
        return {}

    @functools.wraps(base.prepare_inputs_for_generation)
    def prepare_inputs(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        _last_call.inputs = base.prepare_inputs_for_generation(model, *args, **kwargs)
        return _last_call.inputs

    return {"prepare_inputs_for_generation": prepare_inputs, private.GOES_ON_METHOD: _goes_on}


def _goes_on(model: Any, this_peer_finished: Any, *_: object, **__: object) -> bool:
    last = vars(_last_call).pop("inputs", None) if this_peer_finished else None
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
