"""Lets a computation draw the same random numbers again."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


class RandomStates:
    """The CPU's and these GPUs' generators, as they are now."""

    def __init__(self, gpus: Iterable[torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        self._gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.random.fork_rng(list(self._gpus)):
            torch.set_rng_state(self._cpu)
            for gpu, state in self._gpus.items():
                torch.cuda.set_rng_state(state, gpu)
            yield
