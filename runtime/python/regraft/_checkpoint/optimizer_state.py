"""An optimizer's state by its parameters' names, as PyTorch's `get_state_dict` lays it out.

That function and `set_state_dict` take a step to make the state that they expect. Here nothing is
expected: a parameter has the state that was saved, which is none if it never had a gradient.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from regraft._checkpoint.shards import Route, Shards
from regraft._model.state import State, state_of, untied


def optimizer_state(
    model: nn.Module, optimizer: Optimizer, saved: Collection[int]
) -> dict[str, Any]:
    """It includes the values of the optimizer's parameters whose ids are not among `saved`."""
    parameters, packed = _parameters(model, optimizer), optimizer.state_dict()
    names = dict(enumerate(parameters))
    groups = [
        {**group, "params": [names[index] for index in group["params"]]}
        for group in packed["param_groups"]
    ]
    state = {names.get(index, index): values for index, values in packed["state"].items()}
    weights = {name: p.detach() for name, p in parameters.items() if id(p) not in saved}
    return {**packed, "state": state, "param_groups": groups, "weights": weights}


def check_optimizer(model: nn.Module, optimizer: Optimizer, shards: Shards, start: Route) -> None:
    """Raises unless what is saved below `start` is the state of such an optimizer."""
    names = {id(p): name for name, p in _parameters(model, optimizer).items()}
    saved = shards.read((*start, "param_groups"))
    if len(saved) != len(optimizer.param_groups):
        raise shards.error(
            f"the optimizer there has {len(saved)} groups of parameters, and this one "
            f"{len(optimizer.param_groups)}: build it as the job that saved did"
        )
    for index, group in enumerate(optimizer.param_groups):
        if odd := {names[id(p)] for p in group["params"]} ^ set(saved[index]["params"]):
            raise shards.error(
                f"{min(odd)} is in group {index} of only one of the optimizer there and this one: "
                "build it as the job that saved did"
            )
        # A newer PyTorch adds switches, so only numbers tell of another kind of optimizer.
        tuned = {k for k in optimizer.defaults if isinstance(group.get(k), float | tuple)}
        if unknown := tuned - saved[index].keys():
            raise shards.error(
                f"the optimizer there is no {type(optimizer).__name__}, as it has no "
                f"{min(unknown)}: build it as the job that saved did"
            )


def restore_optimizer(model: nn.Module, optimizer: Optimizer, shards: Shards, start: Route) -> None:
    parameters = _parameters(model, optimizer)
    # The shapes of a scalar parameter's moments do not tell them from a count of steps.
    counters = {"step"} | {
        route[1]
        for route, like in shards.below((*start, "state")).items()
        if route[0] in parameters and like is not None and like.dim() < parameters[route[0]].dim()
    }

    def place(route: Route, like: torch.Tensor) -> torch.Tensor | None:
        parameter = parameters.get(route[1]) if len(route) > 1 else None
        if parameter is not None and route[0] == "weights":
            return parameter.detach()
        if not isinstance(parameter, DTensor) or like.dim() != parameter.dim():
            return None
        if like.dim() == 0 and route[2] in counters:
            return None
        if like.shape == parameter.shape:
            return torch.empty_like(parameter.detach(), dtype=like.dtype)
        return parameter.detach().new_empty(like.shape, dtype=like.dtype)  # a factor of a moment

    packed = shards.read(start, place)
    packed.pop("weights", None)
    indices = {name: index for index, name in enumerate(parameters)}
    packed["state"] = {indices.get(name, name): v for name, v in packed.get("state", {}).items()}
    own = optimizer.state_dict()["param_groups"]
    for saved, group in zip(packed["param_groups"], own, strict=True):
        saved |= {key: group[key] for key in ("params", "param_names") if key in group}
    optimizer.load_state_dict(packed)


def _parameters(model: nn.Module, optimizer: Optimizer) -> State:
    """In the optimizer's order. One that is not the model's is named by its position."""
    names = {id(t): name.replace("_orig_mod.", "") for name, t in untied(state_of(model)).items()}
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {names.get(id(p), f"parameter {index}"): p for index, p in enumerate(held)}
