"""Whose collectives run next, when ranks in one pass have come to different ones.

They take turns. In another's turn a rank joins in with its own shards and with gradients of zero,
and keeps its share of each mean. A mean is linear, so the turns add up to the ranks' mean gradient.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

Gradients = Mapping[str, torch.Tensor]
"""By the parameter's name, each placed as that is."""


class Excerpt(NamedTuple):
    """What a rank runs to join in another's collectives."""

    graph: str
    parameters: tuple[tuple[str, int], ...]
    """The graph's inputs, each with its rows, padding included."""
    gradients: tuple[str, ...]
    """Whose it returns."""
    finished: frozenset[str]
    """The parameters whose sums of an accumulation it takes."""


class Joiner(Protocol):
    """Of one model."""

    label: str
    setting: str
    """Its rules and options."""

    def can_join(self, excerpt: Excerpt) -> bool: ...
    def join(self, excerpt: Excerpt, wanted: Collection[str]) -> Gradients: ...
    def keep(self, gradients: Gradients, wanted: Collection[str]) -> None: ...
    def own_sums(self) -> Collection[str]: ...
    def add_own_sums(self, names: Collection[str]) -> None: ...


class Claim(NamedTuple):
    """What a rank asks of those that are to join it."""

    label: str
    wanted: frozenset[str] = frozenset()
    """The parameters to whose `grad` its pass adds."""
    objection: str | None = None


class Wish(NamedTuple):
    """The collectives of one direction of a plan."""

    label: str
    """That of the model."""
    excerpt: Callable[[], Excerpt | None]
    claim: Callable[[], Claim]
    stand_in: Callable[[], None] | None = None
    """Runs them on zeros, if a rank may start them before it has heard the others."""


class Place(NamedTuple):
    """Where a rank is when the ranks differ."""

    digest: int
    phrases: Sequence[str]
    in_backward: bool
    may_wait: bool
    is_ahead: bool
    is_optional: bool
    claim: Claim | None
    settings: Mapping[str, str]
    """Of the models for which it can join in, by their labels."""


class Turn(NamedTuple):
    ranks: list[int]
    claim: Claim | None
    """None if they only give up an optional announcement."""


def next_turn(places: Sequence[Place]) -> Turn | None:
    """Few ranks with the same wish go before many, as those few may then catch up."""
    ahead = [rank for rank, place in enumerate(places) if place.is_ahead]
    optional = [rank for rank, place in enumerate(places) if place.is_optional]
    if optional and not ahead:
        return Turn(optional, None)
    known = dict(set.intersection(*(set(place.settings.items()) for place in places)))
    ready = (place for place in places if place.claim and place.claim.label in known)
    wishes = Counter(place.digest for place in ready if place.is_ahead or not ahead)
    if not wishes:
        return None
    chosen = min(wishes, key=wishes.__getitem__)
    claims = {r: p.claim for r, p in enumerate(places) if p.digest == chosen and p.claim}
    if len(claims) < sum(place.digest == chosen for place in places):
        return None
    wanted = frozenset().union(*(claim.wanted for claim in claims.values()))
    objection = next(filter(None, (claim.objection for claim in claims.values())), None)
    return Turn(list(claims), Claim(claims[min(claims)].label, wanted, objection))
