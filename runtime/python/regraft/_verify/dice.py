"""Random choices that can be replayed with small changes.

Blind luck rarely meets all of a rule's conditions, but most neighbours of a draw that met them do.
So each choice has a key, and a draw can inherit most of an earlier one's.
"""

import random
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

Recipe = dict[tuple[int, Hashable], float]

_CHANGES_PER_DRAW = 3


class Dice:
    """A key is a slot of the pattern and a purpose. Within a draw, one key gives one answer."""

    def __init__(self, source: random.Random, parent: Recipe) -> None:
        self.source = source
        change = _CHANGES_PER_DRAW / max(len(parent), 1)
        self._inherited = {
            key: rolled for key, rolled in parent.items() if source.random() > change
        }
        self.recipe: Recipe = {}

    def roll(self, slot: int, purpose: Hashable) -> float:
        key = (slot, purpose)
        if key not in self.recipe:
            self.recipe[key] = self._inherited.pop(key, self.source.random())
        return self.recipe[key]

    def chance(self, slot: int, purpose: Hashable, probability: float) -> bool:
        return self.roll(slot, purpose) < probability

    def pick(self, slot: int, purpose: Hashable, options: Sequence[T]) -> T:
        return options[int(self.roll(slot, purpose) * len(options))]

    def weighted(self, slot: int, purpose: Hashable, weights: Mapping[T, int]) -> T:
        return self.pick(slot, purpose, [o for o, weight in weights.items() for _ in range(weight)])

    def forget(self, slot: int) -> None:
        self.recipe = {key: rolled for key, rolled in self.recipe.items() if key[0] != slot}
