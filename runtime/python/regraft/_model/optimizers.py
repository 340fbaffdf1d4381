"""Fits the optimizers of a compiled model to it, whenever they were built."""

import functools
import gc
import weakref
from collections.abc import Iterator

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from regraft._compat import private
from regraft._distributed.collective_checker import CollectiveFingerprint
from regraft._distributed.mesh_info import mesh_info_of
from regraft._distributed.shared_batch import checksum
from regraft._distributed.unshard import reshard
from regraft._model.replaced import ReplacedParameter, successor
from regraft._model.sharded import ShardedTensor, distribute
from regraft._model.wrappers import refuse_stock_step
from regraft._support.errors import Error

_averaged = WeakIdKeyDictionary()
"""Plain parameters whose gradients are averaged, each with the model's that it is stepped with."""


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    for group in vars(optimizer).get("param_groups", ()):
        yield from group["params"]


def all_optimizers() -> list[Optimizer]:
    return [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]


def renew_optimizers() -> None:
    """Those that exist get the new parameters, and from now on each step is prepared."""
    _watch_steps()
    for optimizer in all_optimizers():
        for group in vars(optimizer).get("param_groups", ()):
            for old in group["params"]:
                if isinstance(old, ReplacedParameter) and old in optimizer.state:
                    optimizer.state[old.regraft_successor] = optimizer.state.pop(old)
            group["params"][:] = map(successor, group["params"])


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_prepare_step)


@private.never_compiled
def _prepare_step(optimizer: Optimizer, *_: object) -> None:
    _shard_state(optimizer)
    parameters = list(parameters_of(optimizer))
    inside = next((p for p in parameters if type(p) is ShardedTensor), None)
    if inside is not None and inside.device_mesh.size() > 1:
        refuse_stock_step()
        for parameter in parameters:
            is_outside = not isinstance(parameter, DTensor | ReplacedParameter)
            if is_outside and parameter.requires_grad and not _is_averaged(parameter):
                _average_gradients(parameter, inside)


def _shard_state(optimizer: Optimizer) -> None:
    """Such as that of steps before `compile`, or of a `state_dict` that was saved whole."""
    for parameter, state in optimizer.state.items():
        if type(parameter) is ShardedTensor:
            for key, value in state.items():
                if type(value) is torch.Tensor and value.dim() and value.shape == parameter.shape:
                    state[key] = distribute(value.to(parameter.device), parameter)


def _is_averaged(parameter: torch.Tensor) -> bool:
    return parameter in _averaged and _averaged[parameter]() is not None


def _average_gradients(parameter: torch.Tensor, inside: ShardedTensor) -> None:
    """Of one that is not the model's, such as a loss's temperature, while the model lives."""
    name = f"an optimizer's parameter of the shape {list(parameter.shape)}"
    checker, device = mesh_info_of(inside.device_mesh).checker, inside.device_mesh.device_type
    digest = checksum([parameter], parameter.device.type)()
    if (
        checker.post(CollectiveFingerprint(f"the first step of {name}"), [digest]).by_rank()
        != digest
    ).any():
        raise Error(
            f"{name} is not in the compiled model, and differs between the ranks: make it a part "
            "of the model, or, if it is each rank's own, give it an optimizer of its own"
        )
    partner = _averaged[parameter] = weakref.ref(inside)

    @private.never_compiled
    def average(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or (model := partner()) is None:
            return gradient
        own = gradient.to(device)
        mean = reshard(own, private.replicated_like(model, own.detach()), name)
        return mean.full_tensor().to(gradient.device)  # type: ignore[attr-defined, no-any-return]

    private.add_own_hook(parameter, average)
    parameter.grad = average(parameter.grad)
