"""Keeps ranks that disagree from hanging, or from mixing up their tensors.

Before a rank starts any collectives, it announces which. It also announces the end of each forward
and backward pass, and any exception. An announcement is always the same small all-gather, so ranks
at different points still meet in it. If all are in one call of a model, or all in backward, they
then take turns. Otherwise all raise.

All ranks have heard the same announcements, so all expect the same one next. A rank that comes to
those very collectives starts them without waiting for the answer. One that comes to anything else
waits, and if others have gone ahead it first joins them, so that theirs end.
"""

import contextlib
import functools
import hashlib
import itertools
import signal
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from regraft._compat import private
from regraft._distributed.deadlocks import DeadlockWatch
from regraft._distributed.disagreements import FAILURE, disagreement, has_left_out_backward
from regraft._distributed.turns import Excerpt, Gradients, Joiner, Place, Turn, Wish, next_turn
from regraft._support.errors import Error, first_line

T = TypeVar("T")
Figures = npt.NDArray[np.float64]
"""A row of numbers for each rank."""

# PyTorch 2.14 renamed it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

_MOST_NUMBERS = 6
_LOST = "another rank has died"


class CollectiveFingerprint:
    """What a rank comes to next, as phrases in order."""

    def __init__(
        self,
        *phrases: str,
        own: "CollectiveFingerprint | None" = None,
        of_stage: "tuple[int, CollectiveFingerprint] | None" = None,
    ) -> None:
        self.phrases = phrases
        self.own = own
        """What only the ranks that share a batch must agree on."""
        self.of_stage = of_stage
        """This rank's stage, and what only the ranks of that must agree on."""
        text = "\n".join(phrases).encode(errors="backslashreplace")
        self.digest = int.from_bytes(hashlib.blake2b(text, digest_size=6).digest())


_FAILURE, _END_OF_BACKWARD = (
    CollectiveFingerprint(FAILURE),
    CollectiveFingerprint("the end of backward"),
)


class Answer:
    """What the ranks have said in one announcement. Reading it waits for them."""

    def __init__(self, receive: Callable[[], Figures | Turn | Error]) -> None:
        self.outcome = functools.cache(receive)

    def turn(self) -> Turn | None:
        """This rank's, if not all have come to the same."""
        if isinstance(outcome := self.outcome(), Error):
            raise Error(str(outcome))
        return outcome if isinstance(outcome, Turn) else None

    def by_rank(self) -> Figures:
        assert self.turn() is None
        return self.outcome()  # type: ignore[return-value]

    def maxima(self) -> list[float]:
        return self.by_rank().max(0).tolist()  # type: ignore[no-any-return]


class _Prediction(NamedTuple):
    """The collectives that followed an announcement the last time."""

    digest: int
    wish: Wish


class _Announcement(NamedTuple):
    fingerprint: CollectiveFingerprint
    numbers: Sequence[float]
    shown: Sequence[str]
    wish: Wish | None = None
    goes_ahead: bool = False
    is_optional: bool = False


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
        self._has_spoken = False
        """Whether that backward pass has announced anything."""
        self._unread: Answer | None = None
        self._last = self._before_last = 0
        self._predictions: dict[int, _Prediction] = {}
        self._calls: list[int] = []
        """For each call of a model that is under way, what ranks must share to take turns in it."""
        self.joiners: weakref.WeakSet[Joiner] = weakref.WeakSet()
        self._after_backward: dict[Callable[[], None], None] = {}

    def announce(
        self, fingerprint: CollectiveFingerprint, numbers: Sequence[float] = ()
    ) -> list[float]:
        """Gives each number's maximum over the ranks."""
        return self.post(fingerprint, numbers).maxima()

    def post(
        self,
        fingerprint: CollectiveFingerprint,
        numbers: Sequence[float] = (),
        is_optional: bool = False,
    ) -> Answer:
        """Announces without waiting. The next announcement reads the answer, if nothing has. An
        optional one has a turn for its answer if other ranks go on without it."""
        with self._lock:
            self._catch_up(fingerprint)
            shown = fingerprint.phrases
            return self._post(_Announcement(fingerprint, numbers, shown, is_optional=is_optional))

    def forget_predictions(self) -> None:
        """They hold programs, which may be those of models that are gone."""
        self._predictions.clear()

    def after_next_backward(self, work: Callable[[], None]) -> None:
        """All ranks do it once, after the next backward pass that has collectives."""
        if self._group is not None:
            self._after_backward[work] = None

    @contextlib.contextmanager
    def calling_model(self, setting: CollectiveFingerprint) -> Iterator[None]:
        """As `telling_of_failure`. If other ranks are in a backward pass that this one has left
        out, as when its loss has raised, they raise and this one waits for their next call.
        Ranks whose calls have the same `setting` may take turns."""
        self._calls.append(setting.digest)
        try:
            with self.telling_of_failure():
                yield
        finally:
            self._calls.pop()

    def rank(self) -> int:
        return 0 if self._group is None else self._group.rank()

    def is_first(self) -> bool:
        return self.rank() == 0

    def is_first_to(self, task: str) -> bool:
        """Of the ranks that ask. It waits for none, and any thread may ask."""
        if self._group is None:
            return not dist.is_initialized() or dist.get_rank() == 0
        store, own = self._group.get_group_store(), str(self.rank())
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
        wish: Wish | None = None,
        remark: int = 0,
    ) -> Iterator[Answer]:
        """Around the collectives of the fingerprint. `sharing` are the ranks with this batch. The
        block's results may come from ranks that only stood in, and then this raises at its end.
        The last of the answer's numbers is each rank's `remark`."""
        if private.in_backward():
            self.join_pass()
        with self.telling_of_failure(), self._deferring_interrupts():
            with self._lock:
                self._catch_up(fingerprint)
                prediction = self._predictions.get(self._last)
                own = fingerprint.own or CollectiveFingerprint()
                stage, of_stage = fingerprint.of_stage or (0, CollectiveFingerprint())
                goes_ahead = prediction is not None and prediction.digest == fingerprint.digest
                can_stand_in = bool(wish and wish.stand_in and not fingerprint.of_stage)
                numbers = [min(sharing, default=0), own.digest, stage, of_stage.digest]
                numbers += [can_stand_in, remark]
                shown = fingerprint.phrases
                answer = self._post(_Announcement(fingerprint, numbers, shown, wish, goes_ahead))
                if not goes_ahead and answer.turn() is None:
                    if differing_groups(answer.by_rank()[:, :2]):
                        self._compare_within(tuple(sharing), own)
                    if differing_groups(answer.by_rank()[:, 2:4]):
                        self._compare_within((stage,), of_stage)
                    self._predictions.pop(self._before_last, None)
                    if wish and self._before_last and answer.by_rank()[:, 4].all():
                        made = _Prediction(fingerprint.digest, wish)
                        self._predictions[self._before_last] = made
            yield answer
            answer.turn()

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
                raise Error(disagreement(theirs))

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
                self._post(_Announcement(_FAILURE, (), [f"{FAILURE} ({failure})"])).by_rank()
        except Error as error:
            return str(error).startswith(_LOST)
        return False

    def join_pass(self) -> None:
        """All ranks will then announce the end of the backward pass that is running."""
        self.watch_pass()
        self._has_spoken = True

    def watch_pass(self) -> None:
        """The backward pass that is running, with all that will be nested in it. Autograd calls
        `finish` after a pass that succeeds, and else only drops it."""
        if self._group is None or self._open_pass is not None:
            return
        mark = self._open_pass = object()
        self._has_spoken = False

        @private.never_compiled
        def finish() -> None:
            if self._open_pass is mark and not self._has_spoken:
                self._open_pass = None
            elif self._open_pass is mark:
                self._end_pass()
                due, self._after_backward = self._after_backward, {}
                for work in due:
                    work()

        weakref.finalize(finish, self._abandon_pass, mark).atexit = False  # type: ignore[misc]
        private.after_backward(finish)

    def _end_pass(self) -> None:
        """Ranks that took different ways in an accumulation may hold sums of different weights."""
        self._open_pass = None
        digests = self.post(_END_OF_BACKWARD, [zlib.crc32(str(self._own_sums()).encode())])
        if len(set(digests.by_rank()[:, 0])) > 1:
            held = set().union(*self._gather(self._own_sums()))
            for joiner in self.joiners:
                joiner.add_own_sums({name for label, name in held if label == joiner.label})

    def _own_sums(self) -> list[tuple[str, str]]:
        return sorted((joiner.label, name) for joiner in self.joiners for name in joiner.own_sums())

    def _abandon_pass(self, mark: object) -> None:
        with self._lock:
            if mark is not None and self._open_pass is mark:
                if self._has_spoken:
                    self._tell("in backward")
                self._open_pass = None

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
            self._unread.turn()

    def _post(self, said: _Announcement) -> Answer:
        if self._group is None or not said.fingerprint.phrases:
            return Answer(lambda: np.array([said.numbers], np.float64))
        in_backward, fails = private.in_backward(), said.fingerprint is _FAILURE
        setting = 0 if fails else _END_OF_BACKWARD.digest if in_backward else [0, *self._calls][-1]
        may_wait = bool(self._calls) and not (in_backward or said.goes_ahead or fails)
        work, received = self._send(said, setting)

        def receive() -> Figures | Turn | Error:
            nonlocal work, received
            self._unread = None
            try:
                while True:
                    with self._deferring_interrupts():
                        if self._watch is None:
                            work.wait()
                        elif deadlock := self._watch.wait(work):
                            self._raised += 1
                            self._unread = Answer(receive)  # the others may yet come to something
                            return Error(deadlock)
                        rows: Figures = received.numpy(force=True)
                        if (rows[:, 0] == said.fingerprint.digest).all():
                            self._before_last, self._last = self._last, said.fingerprint.digest
                            return rows[:, 3 : 3 + len(said.numbers)]
                        outcome = self._differ(said, rows, in_backward, may_wait)
                        if outcome is not None:
                            break
                        work, received = self._send(said, setting)
            except RuntimeError as error:
                outcome = Error(f"{_LOST}, or has not come to {said.shown[0]}: {first_line(error)}")
            if isinstance(outcome, Error) and not fails:
                self._count_fault()
            return outcome

        self._unread = Answer(receive)
        return self._unread

    def _send(self, said: _Announcement, setting: int) -> tuple[Any, torch.Tensor]:
        assert self._group is not None
        padding = [0.0] * (_MOST_NUMBERS - len(said.numbers))
        figures = [said.fingerprint.digest, said.goes_ahead, setting, *said.numbers, *padding]
        sent = torch.tensor([figures], dtype=torch.float64, device=self._device)
        received = sent.new_empty(self._group.size(), len(figures))
        work = _all_gather(received, sent, self._group, async_op=True)
        if self._watch is not None:
            self._watch.note(work, said.shown[0])
        return work, received

    def _differ(
        self, said: _Announcement, rows: Figures, in_backward: bool, may_wait: bool
    ) -> Turn | Error | None:
        """Gives nothing if this rank is to announce the same again."""
        in_one_pass = bool(rows[0, 2]) and (rows[:, 2] == rows[0, 2]).all()
        follows = rows[:, 1].any() and not said.goes_ahead
        joined = self._follow(self._predictions[self._last], in_one_pass) if follows else None
        self._last, wish = 0, said.wish
        claim = wish.claim() if wish and in_one_pass and self._excerpt_of(wish) else None
        flags = in_backward, may_wait, said.goes_ahead, said.is_optional
        settings = {label: joiner.setting for label, joiner in self._joiners().items()}
        place = Place(said.fingerprint.digest, said.shown, *flags, claim, settings)
        places = self._gather(place)
        turn = next_turn(places) if in_one_pass else None
        if turn is not None and turn.claim and turn.claim.objection:
            return Error(f"the ranks have taken different ways, and {turn.claim.objection}")
        if turn is not None:
            self._take(turn, wish, any(place.is_ahead for place in places), joined)
            return turn if self.rank() in turn.ranks else None
        if (left_out := has_left_out_backward(places)) and may_wait:
            self.faults += 1
            return None
        return Error(disagreement(dict(enumerate(place.phrases for place in places)), left_out))

    def _follow(self, prediction: _Prediction, in_one_pass: bool) -> Gradients | None:
        """Joins the ranks that have gone ahead."""
        wish = prediction.wish
        if in_one_pass and (excerpt := self._excerpt_of(wish)):
            return self._joiners()[wish.label].join(excerpt, ())
        assert wish.stand_in is not None
        return wish.stand_in()

    def _take(self, turn: Turn, wish: Wish | None, has_run: bool, joined: Gradients | None) -> None:
        if turn.claim is None:
            return
        excerpt = [wish.excerpt() if wish and self.rank() == turn.ranks[0] else None]
        if not has_run:
            dist.broadcast_object_list(excerpt, group=self._group, group_src=turn.ranks[0])
        if self.rank() not in turn.ranks:
            joiner = self._joiners()[turn.claim.label]
            joined = joiner.join(excerpt[0], turn.claim.wanted) if joined is None else joined  # type: ignore[arg-type]
            joiner.keep(joined, turn.claim.wanted)

    def _excerpt_of(self, wish: Wish) -> Excerpt | None:
        joiner, excerpt = self._joiners().get(wish.label), wish.excerpt()
        return excerpt if joiner and excerpt and joiner.can_join(excerpt) else None

    def _joiners(self) -> dict[str, Joiner]:
        """Several copies of a model cannot be told apart."""
        counts = Counter(joiner.label for joiner in self.joiners)
        return {joiner.label: joiner for joiner in self.joiners if counts[joiner.label] == 1}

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
