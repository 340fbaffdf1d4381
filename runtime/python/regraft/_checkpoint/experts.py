"""Published mixtures store each expert by itself, and transformers' models stack them."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from regraft._checkpoint.stored import Folder, Stored

_EXPERT = re.compile(r"(?P<owner>.*\.experts)\.(?P<number>\d+)\.(?P<part>\w+)\.weight")
_STACKS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
}
"""Each with the ways to name the matrices whose rows, one after another, make an expert's."""


class _Stack:
    """Reads as one stored tensor does, and only the experts that are asked for."""

    def __init__(self, experts: Sequence[Sequence[Any]]) -> None:
        self._experts = experts

    def get_dtype(self) -> str:
        return str(self._experts[0][0].get_dtype())

    def get_shape(self) -> list[int]:
        shapes = [part.get_shape() for part in self._experts[0]]
        return [len(self._experts), sum(shape[0] for shape in shapes), *shapes[0][1:]]

    def __getitem__(self, index: Any) -> torch.Tensor:
        rows, *others = index if isinstance(index, tuple) else [index]
        chosen = self._experts[slice(None) if rows is ... else rows]
        if not chosen:
            return self._experts[0][0][:0].new_empty(0, *self.get_shape()[1:])  # type: ignore[no-any-return]
        return torch.stack([torch.cat([p[...] for p in parts])[*others,] for parts in chosen])


def with_stacks(stored: Stored, is_wanted: Callable[[str], bool], folder: Folder) -> Stored:
    """With one key for each stack that is wanted, in the place of its experts'."""
    numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
    for found in filter(None, map(_EXPERT.fullmatch, stored)):
        numbers[found["owner"], found["part"]].add(int(found["number"]))
    made = dict(stored)
    for owner in sorted({owner for owner, _ in numbers}):
        for stack, spellings in _STACKS.items():
            parts = next((names for names in spellings if (owner, names[0]) in numbers), None)
            if parts and is_wanted(f"{owner}.{stack}") and f"{owner}.{stack}" not in stored:
                count = 1 + max(max(numbers.get((owner, part), [0])) for part in parts)
                experts = [_take(made, owner, number, parts, folder) for number in range(count)]
                forms = {(p.get_dtype(), *p.get_shape()) for expert in experts for p in expert}
                if len(forms) > 1 or len(forms.pop()) != 3:
                    raise folder.error(f"the experts of {owner} are no matrices of one kind")
                made[f"{owner}.{stack}"] = _Stack(experts)
    return made


def _take(
    stored: Stored, owner: str, number: int, parts: Sequence[str], folder: Folder
) -> list[Any]:
    names = [f"{owner}.{number}.{part}.weight" for part in parts]
    if absent := [name for name in names if name not in stored]:
        raise folder.error(f"{absent[0]} cannot be found, though other experts are there")
    return [stored.pop(name) for name in names]
