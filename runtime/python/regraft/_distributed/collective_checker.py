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
import signal
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from regraft._compat import private
from regraft._distributed.deadlocks import DeadlockWatch
from regraft._support.errors import Error, first_line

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
    "regraft.report tells why code was not compiled. All must also read or write a sharded tensor "
    "if one does, as by saving it or printing its norm."
)
_LEFT_OUT = (
    "\nA rank has left out this backward pass, as when its loss raises, and waits in its next call "
    "of the model. To go on, call zero_grad and take the next batch."
)
_LOST = "another rank has died"


class CollectiveFingerprint:
    """What a rank comes to next, as phrases in order."""

    def __init__(self, *phrases: str, own: "CollectiveFingerprint | None" = None) -> None:
        self.phrases = phrases
        self.own = own
        """What only the ranks that share a batch must agree on."""
        text = "\n".join(phrases).encode(errors="backslashreplace")
        self.digest = int.from_bytes(hashlib.blake2b(text, digest_size=6).digest())


_FAILURE, _END_OF_BACKWARD = (
    CollectiveFingerprint("an exception"),
    CollectiveFingerprint("the end of backward"),
)


class Answer:
    """What the ranks have said in one announcement. Reading it waits for them."""

    def __init__(self, receive: Callable[[], Figures | Error]) -> None:
        self.outcome = functools.cache(receive)

    def by_rank(self) -> Figures:
        if isinstance(outcome := self.outcome(), Error):
            raise Error(str(outcome))
        return outcome

    def maxima(self) -> list[float]:
        return self.by_rank().max(0).tolist()  # type: ignore[no-any-return]


class _Prediction(NamedTuple):
    """The collectives that followed an announcement the last time."""

    digest: int
    stand_in: Callable[[], None]


class _Place(NamedTuple):
    """Where a rank is when the ranks disagree."""

    phrases: Sequence[str]
    in_backward: bool
    may_wait: bool


class CollectiveChecker:
    """Without a group, this process is alone."""

    def __init__(
        self, group: dist.ProcessGroup | None = None, device: str = "cpu", is_own: bool = False
    ) -> None:
        """`is_own` tells a Gloo group that nothing else uses."""
        self._group = group if group is not None and group.size() > 1 else None
        self._device = device
        self._watch = DeadlockWatch(self._group) if self._group and is_own else None
        self.models = itertools.count(1)
        self.faults = 0
        """How many announcements have ended in an exception. It is the same on all ranks."""
        self._raised = 0
        """How many of those this rank has raised or told."""
        self._lock = threading.RLock()  # a GPU's backward has a thread of its own
        self._open_pass: object = None
        self._unread: Answer | None = None
        self._last = self._before_last = 0
        self._predictions: dict[int, _Prediction] = {}
        self._calls = 0
        self._after_backward: dict[Callable[[], None], None] = {}

    def announce(
        self, fingerprint: CollectiveFingerprint, numbers: Sequence[float] = ()
    ) -> list[float]:
        """Gives each number's maximum over the ranks."""
        return self.post(fingerprint, numbers).maxima()

    def post(self, fingerprint: CollectiveFingerprint, numbers: Sequence[float] = ()) -> Answer:
        """Announces without waiting. The next announcement reads the answer, if nothing has."""
        with self._lock:
            self._catch_up(fingerprint)
            return self._post(fingerprint, numbers, fingerprint.phrases)

    def forget_predictions(self) -> None:
        """They hold programs, which may be those of models that are gone."""
        self._predictions.clear()

    def after_next_backward(self, work: Callable[[], None]) -> None:
        """All ranks do it once, after the next backward pass that has collectives."""
        if self._group is not None:
            self._after_backward[work] = None

    @contextlib.contextmanager
    def calling_model(self) -> Iterator[None]:
        """As `telling_of_failure`. If other ranks are in a backward pass that this one has left
        out, as when its loss has raised, they raise and this one waits for their next call."""
        self._calls += 1
        try:
            with self.telling_of_failure():
                yield
        finally:
            self._calls -= 1

    def rank(self) -> int:
        return 0 if self._group is None else self._group.rank()

    def is_first(self) -> bool:
        return self.rank() == 0

    def is_first_to(self, task: str) -> bool:
        """Of the ranks that ask. It waits for none, and any thread may ask."""
        if self._group is None:
            return not dist.is_initialized() or dist.get_rank() == 0
        store, own = self._group.get_group_store(), str(self.rank())  # type: ignore[attr-defined]
        return bool(store.compare_set(f"regraft {task}", "", own).decode() == own)

    def collect(self, subject: str, own: Any) -> list[Any]:
        """Each rank's object, in their order."""
        self.announce(CollectiveFingerprint(subject))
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
        fingerprint: CollectiveFingerprint,
        sharing: Sequence[int] = (),
        stand_in: Callable[[], None] | None = None,
        remark: int = 0,
    ) -> Iterator[Callable[[], list[float]]]:
        """Around the collectives of the fingerprint. `sharing` are the ranks with this batch.
        `stand_in` runs those collectives alone, and the block's results may come from another
        rank's doing so. Then this raises at its end. Gives what reads each rank's `remark`."""
        if private.in_backward():
            self._watch_pass()
        with self.telling_of_failure(), self._deferring_interrupts():
            with self._lock:
                self._catch_up(fingerprint)
                prediction, own = (
                    self._predictions.get(self._last),
                    fingerprint.own or CollectiveFingerprint(),
                )
                goes_ahead = prediction is not None and prediction.digest == fingerprint.digest
                numbers = [min(sharing, default=0), own.digest, stand_in is not None, remark]
                answer = self._post(fingerprint, numbers, fingerprint.phrases, goes_ahead)
                if not goes_ahead:
                    if differing_groups(answer.by_rank()[:, :2]):
                        self._compare_within(tuple(sharing), own)
                    self._predictions.pop(self._before_last, None)
                    if stand_in and self._group and answer.by_rank()[:, 2].all():
                        self._predictions[self._before_last] = _Prediction(
                            fingerprint.digest, stand_in
                        )
            yield lambda: answer.by_rank()[:, 3].tolist()
            answer.by_rank()

    @contextlib.contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Once the other ranks have heard of a collective, this one must not leave it out."""
        handler, received = signal.getsignal(signal.SIGINT), list[Any]()
        on_main = threading.current_thread() is threading.main_thread()
        if self._group is None or not on_main or not callable(handler):
            yield
            return
        signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            if received:
                handler(*received[0])

    def _compare_within(self, sharing: tuple[int, ...], own: CollectiveFingerprint) -> None:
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
        raised = self._raised
        try:
            yield
        except BaseException as error:
            if self._raised == raised:  # or else they know already
                self._read_last()  # which raises if a disagreement is the cause
                lost = self._tell(f"{type(error).__name__}: {first_line(error)}".rstrip(": "))
                if lost and isinstance(error, RuntimeError):
                    raise Error(f"{_LOST}: {first_line(error)}") from error
            raise

    def _tell(self, failure: str) -> bool:
        """Whether that fails too, as another rank is gone."""
        if self._group is None:
            return False
        try:
            with self._lock:
                self._read_last()
                self._count_fault()
                self._post(_FAILURE, (), [f"an exception ({failure})"]).by_rank()
        except Error as error:
            return str(error).startswith(_LOST)
        return False

    def _watch_pass(self) -> None:
        """Autograd calls `finish` after a pass that succeeds, and else only drops it."""
        if self._group is None or self._open_pass is not None:
            return
        mark = self._open_pass = object()

        @private.never_compiled
        def finish() -> None:
            if self._open_pass is mark:
                self._open_pass = None
                self.announce(_END_OF_BACKWARD)
                due, self._after_backward = self._after_backward, {}
                for work in due:
                    work()

        weakref.finalize(finish, self._abandon_pass, mark).atexit = False  # type: ignore[misc]
        private.after_backward(finish)

    def _abandon_pass(self, mark: object) -> None:
        with self._lock:
            if mark is not None and self._open_pass is mark:
                self._tell("in backward")

    def _count_fault(self) -> None:
        self.faults += 1
        self._raised += 1
        self._open_pass = None

    def _catch_up(self, fingerprint: CollectiveFingerprint) -> None:
        self._read_last()
        if fingerprint.phrases and not private.in_backward():
            self._abandon_pass(self._open_pass)

    def _read_last(self) -> None:
        if self._unread is not None:
            self._unread.by_rank()

    def _post(
        self,
        fingerprint: CollectiveFingerprint,
        numbers: Sequence[float],
        shown: Sequence[str],
        goes_ahead: bool = False,
    ) -> Answer:
        if self._group is None or not fingerprint.phrases:
            return Answer(lambda: np.array([numbers], np.float64))
        padding = [0.0] * (_MOST_NUMBERS - len(numbers))
        figures = [fingerprint.digest, goes_ahead, *numbers, *padding]
        sent = torch.tensor([figures], dtype=torch.float64, device=self._device)
        received = sent.new_empty(self._group.size(), len(figures))
        work: Any = _all_gather(received, sent, self._group, async_op=True)

        if self._watch is not None:
            self._watch.note(work, shown[0])
        in_backward = private.in_backward()
        may_wait = self._calls > 0 and not (in_backward or goes_ahead or fingerprint is _FAILURE)

        def receive() -> Figures | Error:
            self._unread = None
            try:
                with self._deferring_interrupts():
                    if self._watch is None:
                        work.wait()
                    elif deadlock := self._watch.wait(work):
                        self._raised += 1
                        self._unread = Answer(receive)  # the others may yet come to something
                        return Error(deadlock)
                    rows: Figures = received.numpy(force=True)
                    if (rows[:, 0] == fingerprint.digest).all():
                        self._before_last, self._last = self._last, fingerprint.digest
                        return rows[:, 2 : 2 + len(numbers)]
                    if rows[:, 1].any() and not goes_ahead:
                        self._predictions[self._last].stand_in()
                    self._last = 0
                    places = self._gather(_Place(shown, in_backward, may_wait))
            except RuntimeError as error:
                message = f"{_LOST}, or has not come to {shown[0]}: {first_line(error)}"
            else:
                left_out = _has_left_out_backward(places)
                message = _disagreement(dict(enumerate(p.phrases for p in places)), left_out)
                if left_out and may_wait:
                    self.faults += 1
                    return self._post(fingerprint, numbers, shown).outcome()
            if fingerprint is not _FAILURE:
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


def _has_left_out_backward(places: Sequence[_Place]) -> bool:
    """Whether some ranks call a model, and all others are in backward."""
    kinds = {(place.in_backward, place.may_wait) for place in places}
    return kinds == {(True, False), (False, True)}


def _disagreement(by_rank: Mapping[int, Sequence[str]], left_out: bool = False) -> str:
    steps = itertools.zip_longest(*by_rank.values(), fillvalue="nothing more at this point")
    sides = defaultdict(list)
    for rank, phrase in zip(
        by_rank, next(step for step in steps if len(set(step)) > 1), strict=True
    ):
        sides[phrase].append(rank)
    lines = [f"\n  {_ranks(ranks)} to {phrase}" for phrase, ranks in sides.items()]
    raised = any(phrase.startswith(_FAILURE.phrases) for phrase in sides)
    advice = _LEFT_OUT if left_out else _ADVICE * (not raised)
    return "the ranks disagree:" + "".join(lines[:_MOST_SIDES_NAMED]) + advice


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} comes"
    others = len(ranks) - _MOST_RANKS_NAMED
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
    return f"ranks {named}{f' and {others} more' * (others > 0)} come"
