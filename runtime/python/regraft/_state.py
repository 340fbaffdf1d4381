"""A model's tensors, as checkpoints name them."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from regraft._peers import peers_of
from regraft._roll_call import RollCall

State = dict[str, torch.Tensor]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def state_of(model: nn.Module) -> State:
    """The stored objects themselves, so a tied weight is one object under several names."""
    return {
        k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, torch.Tensor)
    }


def adapters_of(model: Any) -> dict[str, State]:
    """If it is a peft model, each adapter's tensors under the names of its file."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return {}
    # peft would gather the DTensors that it is shown, so it chooses among stand-ins.
    state = state_of(model)
    shown = {key: torch.empty(t.shape, device="meta") for key, t in state.items()}
    stored = {id(shown[key]): tensor for key, tensor in state.items()}

    def adapter(name: str) -> State:
        chosen = peft.get_peft_model_state_dict(model, dict(shown), name)
        if all(id(tensor) in stored for tensor in chosen.values()):
            return {key: stored[id(tensor)] for key, tensor in chosen.items()}
        return dict(peft.get_peft_model_state_dict(model, dict(state), name))  # it computes them

    return {name: adapter(name) for name in model.peft_config}


def roll_call_of(tensors: Iterable[torch.Tensor]) -> RollCall:
    spread = next((tensor for tensor in tensors if isinstance(tensor, DTensor)), None)
    return RollCall() if spread is None else peers_of(spread.device_mesh).roll
