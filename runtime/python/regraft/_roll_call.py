"""Keeps ranks that disagree from hanging, or from mixing up their tensors.

Before a rank starts any collectives, it announces which. It also announces the end of each forward
and backward pass, and any exception. An announcement is always the same small all-reduce, so ranks
at different points still meet in it, and then all raise.
"""

import contextlib
import hashlib
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from regraft import _private
from regraft._errors import Error, first_line

T = TypeVar("T")

_MOST_NUMBERS = 6
_MOST_RANKS_NAMED = 8
_MOST_SIDES_NAMED = 4
_ADVICE = (
    "\nAll must compile the same model with the same rules and options, call the same modules, and "
    "break the graph at the same places. regraft.report tells why code was not compiled."
)


class Intent:
    """What a rank comes to next, as phrases in order."""

    def __init__(self, *phrases: str, own: "Intent | None" = None) -> None:
        self.phrases = phrases
        self.own = own
        """What only the ranks that share a batch must agree on."""
        text = "\n".join(phrases).encode(errors="backslashreplace")
        self.digest = int.from_bytes(hashlib.blake2b(text, digest_size=6).digest())


_FAILURE, _END_OF_BACKWARD = Intent("an exception"), Intent("the end of backward")


class RollCall:
    """Without a group, this process is alone."""

    def __init__(self, group: dist.ProcessGroup | None = None, device: str = "cpu") -> None:
        self._group = group if group is not None and group.size() > 1 else None
        self._device = device
        self.models = itertools.count(1)
        self.faults = 0
        """How many announcements have ended in an exception. It is the same on all ranks."""
        self._lock = threading.RLock()  # a GPU's backward has a thread of its own
        self._open_pass: object = None

    def announce(self, intent: Intent, numbers: Sequence[float] = ()) -> list[float]:
        """Gives each number's maximum over the ranks."""
        if self._group is None or not intent.phrases:
            return list(numbers)
        with self._lock:
            if not _private.in_backward():
                self._abandon_pass(self._open_pass)
            return self._meet(intent, numbers, intent.phrases)

    def is_first(self) -> bool:
        return self._group is None or self._group.rank() == 0

    def collect(self, subject: str, own: Any) -> list[Any]:
        """Each rank's object, in their order."""
        self.announce(Intent(subject))
        return self._gather(own)

    def on_first(self, subject: str, work: Callable[[], T]) -> T:
        """Only the first rank does the work. All get its result, or raise its `Error`."""
        outcome: T | Error | None = None
        with self.telling_of_failure():
            try:
                outcome = work() if self.is_first() else None
            except Error as error:
                outcome = error
        if isinstance(shared := self.collect(subject, outcome)[0], Error):
            raise shared
        return shared  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def running(self, intent: Intent, sharing: Sequence[int] = ()) -> Iterator[None]:
        """Around the collectives of the intent. `sharing` are the ranks with this one's batch."""
        if _private.in_backward():
            self._watch_pass()
        own = intent.own or Intent()
        highest, lowest = self.announce(intent, [own.digest, -own.digest])
        if highest != -lowest:
            self._compare_within(tuple(sharing), own)
        with self.telling_of_failure():
            yield

    def _compare_within(self, sharing: tuple[int, ...], own: Intent) -> None:
        """Other batches have other sizes, and so perhaps other graphs."""
        everyone = self._gather((sharing, own.phrases))
        for ranks in dict(everyone):
            theirs = {
                rank: phrases for rank, (group, phrases) in enumerate(everyone) if group == ranks
            }
            if len(set(theirs.values())) > 1:
                self._count_fault()
                raise Error(_disagreement(theirs))

    @contextlib.contextmanager
    def telling_of_failure(self) -> Iterator[None]:
        """The other ranks must come to an announcement after this block, or fail in it too."""
        faults = self.faults
        try:
            yield
        except Exception as error:
            if self.faults == faults:  # or else they know already
                self._tell(f"{type(error).__name__}: {first_line(error)}")
            raise

    def _tell(self, failure: str) -> None:
        if self._group is not None:
            with self._lock, contextlib.suppress(Error):
                self._count_fault()
                self._meet(_FAILURE, (), [f"an exception ({failure})"])

    def _watch_pass(self) -> None:
        """Autograd calls `finish` after a pass that succeeds, and else only drops it."""
        if self._group is None or self._open_pass is not None:
            return
        mark = self._open_pass = object()

        def finish() -> None:
            if self._open_pass is mark:
                self._open_pass = None
                self.announce(_END_OF_BACKWARD)

        weakref.finalize(finish, self._abandon_pass, mark).atexit = False  # type: ignore[misc]
        _private.after_backward(finish)

    def _abandon_pass(self, mark: object) -> None:
        with self._lock:
            if mark is not None and self._open_pass is mark:
                self._tell("in backward")

    def _count_fault(self) -> None:
        self.faults += 1
        self._open_pass = None

    def _meet(self, intent: Intent, numbers: Sequence[float], shown: Sequence[str]) -> list[float]:
        padding = [0.0] * (_MOST_NUMBERS - len(numbers))
        figures = [intent.digest, -intent.digest, *numbers, *padding]
        sent = torch.tensor(figures, dtype=torch.float64, device=self._device)
        try:
            dist.all_reduce(sent, dist.ReduceOp.MAX, self._group)
            highest, lowest, *maxima = sent.tolist()
            if highest == -lowest:
                return maxima[: len(numbers)]
            message = _disagreement(dict(enumerate(self._gather(shown))))
        except RuntimeError as error:
            message = f"another rank has died, or has not come to {shown[0]}: {first_line(error)}"
        if intent is not _FAILURE:
            self._count_fault()
        raise Error(message)

    def _gather(self, own: Any) -> list[Any]:
        if self._group is None:
            return [own]
        everyone: list[Any] = [None] * self._group.size()
        dist.all_gather_object(everyone, own, self._group)
        return everyone


def _disagreement(by_rank: Mapping[int, Sequence[str]]) -> str:
    steps = itertools.zip_longest(*by_rank.values(), fillvalue="nothing more at this point")
    sides = defaultdict(list)
    for rank, phrase in zip(
        by_rank, next(step for step in steps if len(set(step)) > 1), strict=True
    ):
        sides[phrase].append(rank)
    lines = [f"\n  {_ranks(ranks)} to {phrase}" for phrase, ranks in sides.items()]
    raised = any(phrase.startswith(_FAILURE.phrases) for phrase in sides)
    return "the ranks disagree:" + "".join(lines[:_MOST_SIDES_NAMED]) + _ADVICE * (not raised)


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} comes"
    others = len(ranks) - _MOST_RANKS_NAMED
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
    return f"ranks {named}{f' and {others} more' * (others > 0)} come"
