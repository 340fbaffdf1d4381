"""Draws arguments for operators, knowing only their kinds and the tensors that came before.

Most draws relate to those tensors, since that is what makes a call valid: the same shape, a shape
that broadcasts or multiplies, a dimension in range. The rule's own literals join the candidates,
with their neighbours, so that a condition such as `shape(x)[-1] >= 64` comes to hold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from regraft._cli.run_inputs import with_strides
from regraft._compat.literals import from_word
from regraft._ir.terms import Word
from regraft._verify.dice import Dice
from regraft._verify.outline import Parameter

STYLE = -1
"""The slot of the choices that hold for a whole graph."""

_LARGEST_SIZE = 4096
MOST_ELEMENTS = 20_000
_DTYPES = {
    "f32": 8,
    "f64": 3,
    "bf16": 2,
    "f16": 2,
    "i64": 2,
    "i32": 1,
    "i8": 1,
    "u8": 1,
    "bool": 1,
    "c64": 1,
}
# exp overflows a float32 at 90.
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 90.0, -90.0, 1e-3, 1e-9)
_ORDINARY, _EXTREME = ["mixed"] * 4 + ["positive"] * 2, ["special", "special", "filled"]
# For a whole graph: numbers that an epsilon outweighs, and positive ones at the end of float16.
_RANGES = {"tiny": (range(-300, 301), -7), "huge": (range(300, 656), 2)}
_BY_NAME = {"mask": "bool", "condition": "bool", "index": "i64", "indices": "i64", "target": "i64"}


# A signature does not say which strings an argument takes, so these go by its name.
_TEXTS = {
    "approximate": ["none", "tanh"],
    "rounding_mode": ["floor", "trunc"],
    "reduce": ["sum", "mean", "prod", "amax", "amin", "add", "multiply"],
    "mode": ["constant", "reflect", "replicate", "circular", "reduced", "complete"],
    "padding": ["same", "valid"],
    "side": ["left", "right"],
    "indexing": ["ij", "xy"],
    "interpolation": ["linear", "lower", "higher", "nearest", "midpoint"],
    "UPLO": ["L", "U"],
    "equation": ["ij,jk->ik", "ij,kj->ik", "bij,bjk->bik", "ij->ji", "...->..."],
    "name": ["weight"],
}
# The integers of a convolution or a pooling, which must nearly all be small.
_WINDOWS = {
    **{name: [1, 1, 1, 2] for name in ("stride", "dilation", "groups")},
    **{name: [0, 0, 0, 1] for name in ("padding", "output_padding")},
    "kernel_size": [1, 2, 2, 3],
}


class Undrawable(Exception):
    """No call can be made in this draw. The message says why."""


@dataclass(frozen=True, eq=False)
class Drawn:
    """A new tensor, with its elements as a graph file spells them."""

    tensor: torch.Tensor
    elements: list[Any]


class Operands:
    def __init__(self, dice: Dice, literals: Sequence[Any], ordinary: bool) -> None:
        self._dice = dice
        self._ordinary = ordinary
        self._range = None if ordinary else dice.source.choice([*_RANGES, *[None] * 12])
        self._numbers = [n for n in literals if type(n) in (int, float)]
        self._integers = [n for n in self._numbers if type(n) is int and abs(n) <= _LARGEST_SIZE]
        self._texts = [text for text in literals if isinstance(text, str)]
        words = [word.name for word in literals if isinstance(word, Word)]
        self._dtypes = _DTYPES | {
            name: _DTYPES.get(name, 0) + 2 for name in words if _is_dtype(name)
        }
        self.bounds_checked = True
        """Whether the operator at hand rejects a bad index, rather than corrupting memory."""
        self.required_shape: list[int] | None = None
        """What the operator at hand counts on for the next tensor."""
        self.batched_rank: int | None = None
        """That of the first tensor, in a graph whose products have a batch."""
        self.seen: list[torch.Tensor] = []
        """The tensors so far. The last is the one that the next argument relates to."""

    def draw(self, slot: int, parameter: Parameter) -> Any:
        dice = self._dice
        if parameter.default is not ... and dice.chance(slot, "default", 0.4):
            return parameter.default
        if parameter.optional and dice.chance(slot, "none", 0.15):
            return None
        if (
            parameter.kind == "int"
            and parameter.name in _WINDOWS
            and dice.chance(slot, "window", 0.8)
        ):
            number = dice.pick(slot, "window size", _WINDOWS[parameter.name])
            return [number] * max(len(self._shape) - 2, 1) if parameter.is_list else number
        if not parameter.is_list:
            return self.item(slot, parameter, 0)
        if parameter.kind == "int":
            return self._integer_list(slot)
        if parameter.kind in ("Dim", "NewDim"):
            return self._dimensions(slot)
        return [
            self.item(slot, parameter, i) for i in range(dice.pick(slot, "length", [1, 2, 2, 3]))
        ]

    def item(self, slot: int, parameter: Parameter, index: int) -> Any:
        dice, kind = self._dice, parameter.kind
        if kind == "Tensor" and parameter.name == "other" and dice.chance(slot, "number", 0.3):
            kind = "Scalar"
        rank = len(self._shape) + (kind == "NewDim")
        options: Sequence[object]
        match kind:
            case "Tensor" | "Any":
                return self._tensor(slot, index, _BY_NAME.get(parameter.name))
            case "Dim" | "NewDim":
                options = range(-rank, rank) or [0]
            case "int":
                options = [
                    0,
                    0,
                    0,
                    1,
                    1,
                    2,
                    3,
                    -1,
                    *self._shape,
                    *self._shape,
                    *self._near_literals(),
                ]
            case "float":
                options = [0.5, 1.0, 0.0, 2.0, 0.1, 1e-5, *map(float, self._numbers)]
            case "Scalar":
                options = [0, 1, 2, -1, 3, 0.0, 1.0, 0.5, 0.1, -2.5, *self._numbers, *self._numbers]
                if dice.chance(
                    slot, ("of a size", index), 0.2
                ):  # as in a mean, or attention's scale
                    size = max(self._size(slot, ("size", index)), 1)
                    options = [size, 1 / size, size**0.5, size**-0.5]
            case "bool":
                options = [False, True]
            case "Type":
                options = [
                    Word(self._dtype(slot, 0)),
                    Word(dice.weighted(slot, "other", self._dtypes)),
                ]
            case "MemoryFormat":
                options = [Word("contiguous_format"), Word("preserve_format")]
            case "Device" | "Layout":
                options = [Word("cpu" if kind == "Device" else "strided")]
            case "str":
                options = [*self._texts, *_TEXTS.get(parameter.name, [])] or [""]
            case _:
                raise Undrawable(f"no argument of the kind {kind} can be made up")
        return dice.pick(slot, ("item", index), options)

    @property
    def _shape(self) -> list[int]:
        return list(self.seen[-1].shape) if self.seen else []

    def _near_literals(self) -> list[int]:
        return [near for n in self._integers for near in (n, n, n - 1, n + 1, 2 * n)]

    def _size(self, slot: int, purpose: object) -> int:
        """A graph has few distinct sizes, so that they often agree. With one, all is square."""
        dice = self._dice
        which = dice.pick(slot, purpose, range(dice.pick(STYLE, "sizes", [1, 2, 3, 3])))
        large = [size for size in self._near_literals() if size > 3]
        if large and dice.chance(STYLE, ("large", which), 0.3):
            return dice.pick(STYLE, ("literal", which), large)
        return dice.weighted(
            STYLE, ("size", which), {2: 10, 3: 8, 4: 6, 1: 4, 5: 2, 6: 2, 17: 1, 0: 1, 300: 1}
        )

    def _dimensions(self, slot: int) -> list[int]:
        rank = len(self._shape)
        order = sorted(range(rank), key=lambda d: self._dice.roll(slot, ("order", d)))
        some = order[: self._dice.pick(slot, "count", [rank, rank, 1, 2])]
        return [d - rank if self._dice.chance(slot, ("negative", d), 0.2) else d for d in some]

    def _integer_list(self, slot: int) -> list[int]:
        dice, shape = self._dice, self._shape
        size = self._size(slot, "size")
        at = dice.pick(slot, "at", range(len(shape) + 1))
        head, tail = shape[:at], shape[at:]
        whole = tail[0] if tail else 1
        dense = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
        small = [dice.pick(slot, ("small", i), [0, 0, 1, 2]) for i in range(4)]
        other = list(dice.pick(slot, "like", self.seen).shape) if self.seen else []
        options = [shape, shape, shape[::-1], tail, shape[-1:], other, dense]
        options += [[*head, -1], [-1, *tail], [*head, 1, *tail], [math.prod(head), math.prod(tail)]]
        options += [[size, *shape], [size if n == 1 else n for n in shape], [size], [size, -1]]
        options += [[*head, whole + size, *tail[1:]], [whole // 2, whole - whole // 2]]
        options += [small[:1], small[:2], small, [1, 1]]
        return dice.pick(slot, "list", options)

    def _dtype(self, slot: int, index: int) -> str:
        own = self._dice.chance(slot, ("mixed", index), 0.2)
        return self._dice.weighted(slot if own else STYLE, ("dtype", index * own), self._dtypes)

    def _tensor_shape(self, slot: int, index: int) -> list[int]:
        if self.required_shape is not None:
            return self.required_shape
        dice, like = self._dice, self._shape
        if self.batched_rank and not self.seen:
            return [self._size(slot, ("size", index, d)) for d in range(self.batched_rank)]
        if self.batched_rank and dice.chance(slot, ("as the first", index), 0.4):
            return list(self.seen[0].shape)
        relations = {
            "same": 6,
            "broadcast": 3,
            "product": 2,
            "weight": 2,
            "kernel": 1,
            "bias": 1,
            "free": 3,
        }
        size = self._size(slot, ("size", index))
        match dice.weighted(slot, ("relation", index), relations) if self.seen else "free":
            case "same":
                return like
            case "broadcast":
                kept = like[dice.pick(slot, ("dropped", index), range(len(like) + 1)) :]
                return [
                    1 if dice.chance(slot, ("one", index, d), 0.3) else n
                    for d, n in enumerate(kept)
                ]
            case "product":
                return [*like[:-2], *like[-1:], size]
            case "bias":
                return like[:1]
            case "kernel":
                return [size, *like[1:2], *(min(n, 2) for n in like[2:])]
            case "weight":
                return [size, *like[-1:]]
        rank = dice.weighted(slot, ("rank", index), {2: 8, 1: 4, 3: 4, 4: 2, 0: 1})
        return [self._size(slot, ("size", index, d)) for d in range(rank)]

    def _tensor(self, slot: int, index: int, role: str | None) -> Drawn:
        shape = self._tensor_shape(slot, index)
        if math.prod(shape) > MOST_ELEMENTS:
            raise Undrawable(f"its tensors would have over {MOST_ELEMENTS:,} elements")
        dtype = from_word(role or self._dtype(slot, index))
        # A graph file has no complex literals, so each element is given as two real ones.
        count = math.prod(shape) * (2 if dtype.is_complex else 1)
        elements = self._indices(count) if role == "i64" else self._elements(count, dtype)
        if dtype.is_complex:
            pairs = torch.tensor(elements, dtype=dtype.to_real()).view(*shape, 2)
            self.seen.append(torch.view_as_complex(pairs))
        else:
            dense = torch.tensor(elements, dtype=dtype).view(shape)
            self.seen.append(with_strides(dense, self._strides(slot, index, shape)))
        return Drawn(self.seen[-1], elements)

    def _strides(self, slot: int, index: int, shape: list[int]) -> list[int]:
        dice = self._dice
        layout = dice.weighted(
            slot, ("layout", index), {"dense": 12, "permuted": 4, "stepped": 2, "repeated": 2}
        )
        order = list(reversed(range(len(shape))))
        if layout != "dense":
            order.sort(key=lambda d: dice.roll(slot, ("order", index, d)))
        strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
        for d in order[layout == "repeated" :]:
            strides[d], step = step, step * max(shape[d], 1)
        return strides

    def _indices(self, count: int) -> list[Any]:
        source = self._dice.source
        size = max(source.choice([2, *self._shape]), 1) if self.bounds_checked else 1
        low = -size if self.bounds_checked and source.random() < 0.25 else 0
        return [source.randrange(low, size) for _ in range(count)]

    def _elements(self, count: int, dtype: torch.dtype) -> list[Any]:
        source = self._dice.source
        style = self._range or source.choice(_ORDINARY if self._ordinary else _ORDINARY + _EXTREME)
        low = 0 if style == "positive" or not dtype.is_signed else -1
        plain: list[Any]
        special: Sequence[Any]
        if dtype == torch.bool:
            plain, special = source.choices([False, True], k=count), [False, True]
        elif dtype.is_floating_point or dtype.is_complex:
            # Three digits read well, and yet fill the mantissa.
            digits, exponent = _RANGES.get(style, (range(300 * low, 301), -2))
            plain = [float(f"{n}e{exponent}") for n in source.choices(digits, k=count)]
            special = [*_SPECIAL, *(float(n) for n in self._numbers if abs(n) <= _LARGEST_SIZE)]
        else:
            plain, limits = source.choices(range(5 * low, 6), k=count), torch.iinfo(dtype)
            # Dividing the lowest 32-bit or 64-bit integer by -1 would end the process.
            special = [0, 1, min(limits.max, 2**63 - 1), limits.min + (limits.bits >= 32)]
        if style == "filled":
            return [source.choice(special)] * count
        share = 0.4 if style == "special" else 0
        return [source.choice(special) if source.random() < share else n for n in plain]


def _is_dtype(name: str) -> bool:
    try:
        return isinstance(from_word(name), torch.dtype)
    except RuntimeError:
        return False
