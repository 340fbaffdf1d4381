"""PyTorch's dtypes, devices and memory formats as the words of the standard dialects."""

from collections.abc import Callable
from typing import Any

import torch

from regraft._ir.terms import GraphName, Value, Word
from regraft._support.errors import Unsupported

_NAMES: dict[object, str] = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "c64",
    torch.complex128: "c128",
    torch.strided: "strided",
    torch.contiguous_format: "contiguous_format",
    torch.preserve_format: "preserve_format",
    torch.channels_last: "channels_last",
    torch.channels_last_3d: "channels_last_3d",
}
_VALUES = {name: value for value, name in _NAMES.items()}


def to_word(value: object) -> Word:
    if isinstance(value, torch.device):
        if value.type in ("cpu", "cuda", "meta"):
            return Word(str(value) if value.type == "cuda" else value.type)
    elif isinstance(value, torch.dtype | torch.layout | torch.memory_format) and value in _NAMES:
        return Word(_NAMES[value])
    raise Unsupported(f"a graph file cannot hold {value!r}")


def to_literal(argument: object) -> object:
    if argument is None or isinstance(argument, bool | float | str):
        return argument
    if isinstance(argument, int) and -(2**63) <= argument < 2**63:
        return argument
    return to_word(argument)


def from_word(name: str) -> Any:
    return _VALUES[name] if name in _VALUES else torch.device(name)


def from_term(term: Any, resolve: Callable[[Value | GraphName], Any]) -> Any:
    """An argument as PyTorch takes it."""
    match term:
        case list():
            return [from_term(item, resolve) for item in term]
        case Word(name):
            return from_word(name)
        case Value() | GraphName():
            return resolve(term)
    return term
