"""Keeps ranks that disagree from hanging, or from mixing up their tensors.

Before a rank starts any collectives, it announces which. It also announces the end of each forward
and backward pass, and any exception. An announcement is always the same small all-gather, so ranks
at different points still meet in it, and then all raise.

All ranks have heard the same announcements, so all expect the same one next. A rank that comes to
those very collectives starts them without waiting for the answer. One that comes to anything else
waits, and if others have gone ahead it stands in for itself, with zeros, so that theirs end.
"""

import contextlib
import functools
import hashlib
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from regraft import _private
from regraft._errors import Error, first_line

T = TypeVar("T")
Figures = npt.NDArray[np.float64]
"""A row of numbers for each rank."""

# PyTorch 2.14 renamed it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

_MOST_NUMBERS = 6
_MOST_RANKS_NAMED = 8
_MOST_SIDES_NAMED = 4
_ADVICE = (
    "\nAll must compile the same model with the same rules and options, call the same modules, "
    "run the same backward passes, and break the graph at the same places. "
    "regraft.report tells why code was not compiled."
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


class Answer:
    """What the ranks have said in one announcement. Reading it waits for them."""

    def __init__(self, receive: Callable[[], Figures | Error]) -> None:
        self._outcome = functools.cache(receive)

    def by_rank(self) -> Figures:
        if isinstance(outcome := self._outcome(), Error):
            raise Error(str(outcome))
        return outcome

    def maxima(self) -> list[float]:
        return self.by_rank().max(0).tolist()  # type: ignore[no-any-return]


class _Habit(NamedTuple):
    """The collectives that followed an announcement the last time."""

    digest: int
    stand_in: Callable[[], None]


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
        self._unread: Answer | None = None
        self._last = 0
        self._habits: dict[int, _Habit] = {}

    def announce(self, intent: Intent, numbers: Sequence[float] = ()) -> list[float]:
        """Gives each number's maximum over the ranks."""
        return self.post(intent, numbers).maxima()

    def post(self, intent: Intent, numbers: Sequence[float] = ()) -> Answer:
        """Announces without waiting. The next announcement reads the answer, if nothing has."""
        with self._lock:
            self._catch_up(intent)
            return self._post(intent, numbers, intent.phrases)

    def forget_habits(self) -> None:
        """They hold programs, which may be those of models that are gone."""
        self._habits.clear()

    def rank(self) -> int:
        return 0 if self._group is None else self._group.rank()

    def is_first(self) -> bool:
        return self.rank() == 0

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
    def running(
        self,
        intent: Intent,
        sharing: Sequence[int] = (),
        stand_in: Callable[[], None] | None = None,
    ) -> Iterator[None]:
        """Around the collectives of the intent. `sharing` are the ranks with this one's batch.
        `stand_in` runs those collectives alone, and the block's results may come from another
        rank's doing so. Then this raises at its end."""
        if _private.in_backward():
            self._watch_pass()
        with self._lock:
            self._catch_up(intent)
            before, own = self._last, intent.own or Intent()
            goes_ahead = before in self._habits and self._habits[before].digest == intent.digest
            numbers = [min(sharing, default=0), own.digest, stand_in is not None]
            answer = self._post(intent, numbers, intent.phrases, goes_ahead)
            if not goes_ahead:
                if differing_groups(answer.by_rank()[:, :2]):
                    self._compare_within(tuple(sharing), own)
                self._habits.pop(before, None)
                if stand_in and self._group and answer.by_rank()[:, 2].all():
                    self._habits[before] = _Habit(intent.digest, stand_in)
        with self.telling_of_failure():
            yield
        answer.by_rank()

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
                self._read_last()  # which raises if a disagreement is the cause
                self._tell(f"{type(error).__name__}: {first_line(error)}")
            raise

    def _tell(self, failure: str) -> None:
        if self._group is not None:
            with self._lock, contextlib.suppress(Error):
                self._read_last()
                self._count_fault()
                self._post(_FAILURE, (), [f"an exception ({failure})"]).by_rank()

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

    def _catch_up(self, intent: Intent) -> None:
        self._read_last()
        if intent.phrases and not _private.in_backward():
            self._abandon_pass(self._open_pass)

    def _read_last(self) -> None:
        if self._unread is not None:
            self._unread.by_rank()

    def _post(
        self,
        intent: Intent,
        numbers: Sequence[float],
        shown: Sequence[str],
        goes_ahead: bool = False,
    ) -> Answer:
        if self._group is None or not intent.phrases:
            return Answer(lambda: np.array([numbers], np.float64))
        padding = [0.0] * (_MOST_NUMBERS - len(numbers))
        figures = [intent.digest, goes_ahead, *numbers, *padding]
        sent = torch.tensor([figures], dtype=torch.float64, device=self._device)
        received = sent.new_empty(self._group.size(), len(figures))
        work: Any = _all_gather(received, sent, self._group, async_op=True)

        def receive() -> Figures | Error:
            self._unread = None
            try:
                work.wait()
                rows: Figures = received.numpy(force=True)
                if (rows[:, 0] == intent.digest).all():
                    self._last = intent.digest
                    return rows[:, 2 : 2 + len(numbers)]
                if rows[:, 1].any() and not goes_ahead:
                    self._habits[self._last].stand_in()
                message = _disagreement(dict(enumerate(self._gather(shown))))
            except RuntimeError as error:
                message = (
                    f"another rank has died, or has not come to {shown[0]}: {first_line(error)}"
                )
            if intent is not _FAILURE:
                self._count_fault()
            return Error(message)

        self._unread = Answer(receive)
        return self._unread

    def _gather(self, own: Any) -> list[Any]:
        if self._group is None:
            return [own]
        everyone: list[Any] = [None] * self._group.size()
        dist.all_gather_object(everyone, own, self._group)
        return everyone


def differing_groups(figures: Figures) -> list[int]:
    """Each row is a group's number and then digests. Gives the groups whose rows are not alike."""
    groups, counts = np.unique(np.unique(figures, axis=0)[:, 0], return_counts=True)
    return [int(group) for group in groups[counts > 1]]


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
