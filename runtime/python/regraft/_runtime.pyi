from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from regraft._engine import Module

class CommContext:
    axes: list[str]
    def __init__(self, groups: dict[str, str], thread_seed: int | None = None) -> None: ...
    def sibling(self) -> CommContext: ...
    def all_gather(self, shard: Tensor, rows: int, group: str = ...) -> Tensor: ...
    def reduce_scatter(self, whole: Tensor, mean: bool, group: str = ...) -> Tensor: ...
    def all_reduce(self, x: Tensor, mean: bool, group: str = ...) -> Tensor: ...
    def forget_gathered(self) -> None: ...
    def exchange_deferred(self, sums: dict[str, Tensor], /) -> dict[str, Tensor]: ...

class NodeTimer:
    def __init__(self, device: str, /) -> None: ...
    def seconds(self) -> list[float]: ...

class Allocation:
    value: str
    bytes: int
    first: tuple[int, int]
    last: tuple[int, int] | None

class Seconds:
    work: float
    wait: float

class RunLog:
    def allocations(self) -> list[Allocation]: ...
    def seconds(self) -> list[list[Seconds]]: ...

class Fingerprint:
    phrases: list[str]
    collectives: list[tuple[int, bool]]
    on_activations: list[str]
    has_fixed_sizes: bool
    def __init__(self, module: Module, graph: str, backward: bool, label: str, /) -> None: ...

class RegionOutline:
    places: list[int]
    inputs: list[str]
    outputs: list[str]

class Program:
    def __init__(
        self,
        module: Module,
        graph: str,
        check_results: bool,
        device: str | None = None,
        compilable: Sequence[bool] = (),
    ) -> None: ...
    def forward(
        self,
        inputs: list[Any],
        comm: CommContext,
        timer: NodeTimer | None = None,
        cleared: frozenset[str] = ...,
        regions: tuple[Callable[[list[Any]], Any] | None, ...] = (),
        log: RunLog | None = None,
    ) -> list[Any]: ...
    backward = forward
    def regions(self, backward: bool, /) -> list[RegionOutline]: ...
    def sizes(self) -> dict[str, tuple[int, int | None]]: ...
    def stand_in(self, backward: bool, comm: CommContext) -> None: ...
    def saved(self) -> list[str]: ...

class Recipe:
    def __init__(self, module: Module, /) -> None: ...
    def text(self) -> str: ...

class HeldResults:
    def fetch(self, recipe: Recipe, weights: Sequence[Tensor], /) -> list[Tensor]: ...
    def forget(self, storage: int, /) -> None: ...
    def clear(self) -> None: ...
    def bytes(self) -> int: ...
    def computations(self) -> int: ...

class PrecomputedPart:
    recipe: Recipe
    weights: list[int]
    results: list[str]

class Precomputation:
    rest: Module
    parts: list[PrecomputedPart]
    @staticmethod
    def of(module: Module, graph: str, /) -> Precomputation | None: ...
    def fetch(self, inputs: list[Any], held: HeldResults, /) -> list[Any]:
        """What the rest of the graph takes after these, its own inputs."""

class Relocation:
    def __init__(self, tensors: list[Tensor], folder: str | None, /) -> None: ...
    def finish(self) -> None: ...

def record_step(
    inputs: Sequence[Tensor],
    outputs: Sequence[tuple[Tensor, Sequence[int]]],
    saved: list[Any],
    backward: Callable[[list[Any], set[int]], Sequence[Tensor | None]],
    /,
) -> None: ...
def is_offloaded(tensor: Tensor, /) -> bool: ...
def watch_gradient(tensor: Tensor, /) -> Callable[[], bool]: ...
def spanned_axes(axes: Sequence[str], group: str, /) -> list[str]: ...
def share_version(tensor: Tensor, owner: Tensor, /) -> None:
    """From now on autograd takes a write to the one for a write to the other."""

def values_to_clear(module: Module, graph: str, absent: frozenset[int], /) -> frozenset[str]: ...
def stream_text(module: Module, graph: str, /) -> str: ...

# Only where it was built with NCCL, against a CUDA build of PyTorch.
def nccl_unique_id() -> bytes: ...
def nccl_comm(
    groups: dict[str, tuple[bytes, int, int]], device: str, milliseconds: int, /
) -> CommContext: ...
