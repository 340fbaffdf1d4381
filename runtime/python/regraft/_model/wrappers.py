"""Refuses other libraries' ways to distribute a model that is compiled, and tells the right way.

None has an interface for that. So they are known by their frames, when they ask for the parameters.
"""

import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from regraft._compat import private
from regraft._support.errors import Error

WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel, FullyShardedDataParallel)
OWN_OPTIMIZER = "regraft_is_prepared"
"""The mark of accelerate's wrapper around an optimizer, if `regraft.Accelerator` has made it."""

_STOCK = (
    "use regraft.Accelerator in the place of accelerate's, or regraft.Trainer in the place of "
    "transformers', as in `class Mine(regraft.Trainer, trl.SFTTrainer)`. Both compile the model"
)
_SHARDING = {
    (private.FULLY_SHARD_MODULE, "fully_shard"): "fully_shard",
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "__init__"): "FSDP",
    ("deepspeed.runtime.engine", "__init__"): "DeepSpeed",
}
_PREPARING = "accelerate.accelerator", "prepare_model"


def _callers(depth: int) -> Iterator[tuple[tuple[object, str], FrameType]]:
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(2)), depth):
        yield (frame.f_globals.get("__name__"), frame.f_code.co_name), frame


def refuse_caller() -> None:
    """Of a compiled model's `named_parameters`."""
    for name, frame in _callers(8):
        if name in _SHARDING:
            raise Error(
                f"{_SHARDING[name]} is given a model from regraft.compile, which has already "
                "distributed it: leave out one of the two, as the set zero3 shards the weights"
            )
        if name == _PREPARING and not frame.f_locals.get("evaluation_mode"):
            raise Error(f"accelerate would distribute a model from regraft.compile again: {_STOCK}")


def refuse_wrapper(wrapper: nn.Module) -> None:
    """Of a compiled model."""
    if any(name == _PREPARING for name, _ in _callers(12)):
        raise Error(f"accelerate would wrap a model from regraft.compile in DDP: {_STOCK}")
    raise Error(
        f"{type(wrapper).__name__} is given a model from regraft.compile, which already averages "
        "its gradients: train the model itself. For whole weights, compile with rules=['ddp']. In "
        "Lightning, use ModelParallelStrategy, and compile in configure_model"
    )


def refuse_stock_step() -> None:
    """Of an optimizer with distributed parameters."""
    for name, frame in _callers(12):
        if name == ("accelerate.optimizer", "step") and OWN_OPTIMIZER not in vars(
            frame.f_locals["self"]
        ):
            raise Error(
                "accelerate's save_state would lose the weights and the optimizer's state of a "
                f"model from regraft.compile: {_STOCK}"
            )


def check_unwrapped(model: nn.Module) -> None:
    for name, module in model.named_modules():
        subject = f"its part {name}" if name else "the model"
        if isinstance(module, WRAPPERS):
            raise Error(
                f"regraft.compile takes the place of {type(module).__name__}, in which {subject} "
                "is wrapped: give it the model before you wrap it, and leave the wrapper out"
            )
        if isinstance(module, FSDPModule):
            raise Error(
                f"regraft.compile takes the place of fully_shard, which has sharded {subject}: "
                "leave that out, as the set zero3 shards the weights"
            )
