"""Times the nodes of a model's graphs, and the rest of its steps."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

from regraft._planning.plan import Plan, Sizes
from regraft._runtime import NodeTimer

_DISTURBED = 1.5  # times the usual run


class StepTimer:
    def __init__(self, device: str) -> None:
        self._device = device
        self._runs: defaultdict[tuple[Plan, Sizes, bool], list[list[float]]] = defaultdict(list)
        self._outside: list[float] = []
        self._since: float | None = None
        self._inside = 0.0

    def next_step(self) -> None:
        now = time.perf_counter()
        if self._since is not None:
            self._outside.append(now - self._since - self._inside)
        self._since, self._inside = now, 0.0

    @contextlib.contextmanager
    def timing(self, plan: Plan, sizes: Sizes, backward: bool) -> Iterator[NodeTimer]:
        timer, start = NodeTimer(self._device), time.perf_counter()
        yield timer
        self._inside += time.perf_counter() - start
        self._runs[plan, sizes, backward].append(timer.seconds())

    def outside_seconds(self) -> float | None:
        """The median leaves out a step that compiled. None if there has been no step."""
        return statistics.median_low(self._outside) if self._outside else None

    def operator_seconds(self) -> dict[str, float]:
        """By signature, the mean over the nodes that have it."""
        found = defaultdict(list)
        for (plan, sizes, _), runs in self._runs.items():
            # The link's threads interrupt another node each time, which a median would not count.
            limit = _DISTURBED * statistics.median_low(map(sum, runs))
            usual = [run for run in runs if sum(run) <= limit]
            by_node = map(statistics.fmean, zip(*usual, strict=True))
            for signature, seconds in zip(plan.signatures(sizes), by_node, strict=False):
                if signature and seconds > 0:
                    found[signature].append(seconds)
        return {signature: statistics.fmean(seconds) for signature, seconds in found.items()}
