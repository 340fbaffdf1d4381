"""What a report consists of."""

from dataclasses import dataclass, field

from regraft._reporting.course import Course

KEPT, AGAIN, WHOLE = (
    "gathered once and kept",
    "gathered again for backward",
    "whole on each rank, being small or not under ZeRO",
)


@dataclass
class Compile:
    """Of one graph."""

    place: str
    """The function that the graph starts in."""
    cause: str
    seconds: float = 0.0
    cached: bool = False
    """Whether its step graph came from the cache on disk."""

    def __str__(self) -> str:
        source = " with a graph from the cache" * self.cached
        return f"{self.place}: compiled in {self.seconds:.1f} s{source}, for {self.cause}"


@dataclass
class Figures:
    graphs: list[str] = field(default_factory=list, repr=False)
    """The text of each rewritten graph, as it ran last."""
    fired: dict[str, int] = field(default_factory=dict)
    """How often each rule has fired."""
    uncompiled: list[str] = field(default_factory=list)
    """Each function or call that runs uncompiled, as "file:line: in function: reason"."""
    compiles: list[Compile] = field(default_factory=list)
    """Each with its place, its cause and its seconds."""
    model: str = ""
    sets: list[str] = field(default_factory=list)
    ranks: int = 1
    mesh: str = ""
    device: str = "cpu"
    dtype: str = ""
    """Of the matrix products."""
    budget: int | str = "min"
    budget_bytes: int | None = None
    is_cautious: bool = False
    """Whether the step ran as under `min`, as its batch was larger than any before."""
    planned: Course | None = None
    measured: Course | None = None
    """Both are None before the first training step."""
    allocator_peak_bytes: int | None = None
    """On a GPU, PyTorch's own figure for the whole process."""
    precomputed_bytes: int = 0
    """Of what has been computed from frozen weights, and is held beside them."""
    step_seconds: float | None = None
    outside_seconds: float | None = None
    """Of the median among the latest steps: all of it, and the part outside its graphs."""
    weights: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """The names of the parameters, by what happens to them."""
    activations: dict[str, int] = field(default_factory=dict)
    """How many are "recomputed" or "offloaded"."""

    @property
    def timed(self) -> Course | None:
        """The host's times are the device's only on a CPU."""
        return self.measured if self.device == "cpu" else self.planned
