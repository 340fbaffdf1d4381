"""The two functions of a draft, and the arguments that they are traced with."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from regraft._support.errors import Error

_SIZE, _CPU = 8, torch.device("cpu")
_RANKS = (2, 3, 4, 1)
_GUESSES_PER_RANK = 27
_BY_ANNOTATION = {"float": 0.5, "int": 2, "bool": False}
_VECTOR = re.compile(r"(.*_)?(bias|gamma|beta|mean|var)")


@dataclass(frozen=True)
class Operand:
    """What tracing needs to know of an example tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    device: torch.device = _CPU
    order: tuple[int, ...] | None = None
    """Of its dimensions in memory, the outermost first, unless it is contiguous."""
    learns: bool = False


Examples = dict[str, Any]
"""An `Operand` or a plain value for each of the pattern's parameters."""


class Function:
    """The pattern or the replacement."""

    def __init__(self, role: str, code: Callable[..., object]) -> None:
        if not callable(code):
            raise Error(f"the {role} must be a function, not a {type(code).__name__}")
        self.role, self.code = role, code
        try:
            signature = inspect.signature(
                code.forward if isinstance(code, torch.nn.Module) else code
            )
        except ValueError:
            raise Error(f"the {role} has no named parameters: call it from a function") from None
        self.parameters = signature.parameters
        for parameter in self.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise Error(f"the {role} takes {parameter}, but each argument needs a name")
        self._sources = {name: name for name in self.parameters}

    def take_arguments_of(self, pattern: "Function") -> None:
        """By name, or by position if no name is the same."""
        own, theirs = self.parameters, pattern.parameters
        if len(own) == len(theirs) and own.keys().isdisjoint(theirs):
            self._sources = dict(zip(own, theirs, strict=True))
            return
        for name in [name for name in own if name not in theirs]:
            if own[name].default is own[name].empty:
                raise Error(f"the {self.role} takes '{name}', which the pattern does not")
            del self._sources[name]

    def __call__(self, arguments: Mapping[str, object]) -> object:
        given = {own: arguments[source] for own, source in self._sources.items()}
        unnamed = (p for p in self.parameters.values() if p.kind is p.POSITIONAL_ONLY)
        positional = [given.pop(p.name, p.default) for p in unnamed]
        return self.code(*positional, **given)


def candidates(pattern: Function, inputs: object) -> Iterator[Examples]:
    """The given examples, with one guess after another for the tensors that have none."""
    given = {name: _example(name, value) for name, value in _by_name(pattern, inputs).items()}
    for name, parameter in pattern.parameters.items():
        annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
        if name not in given and parameter.default is not parameter.empty:
            given[name] = _example(name, parameter.default)
        elif name not in given and annotation in _BY_ANNOTATION:
            given[name] = _BY_ANNOTATION[annotation]
    missing = [name for name in pattern.parameters if name not in given]
    for ranks in _ranks(missing):
        guessed = {name: Operand((_SIZE,) * n) for name, n in zip(missing, ranks, strict=True)}
        yield {name: (given | guessed)[name] for name in pattern.parameters}


def _ranks(names: Sequence[str]) -> Iterator[tuple[int, ...]]:
    """Matrices if those will do. After the first tensor, any may be a weight or a bias."""
    for rank in _RANKS:
        options = [[1, rank, 2] if _VECTOR.fullmatch(name) else [rank, 2, 1] for name in names]
        guesses = itertools.product(*[[rank]][: len(names)], *map(dict.fromkeys, options[1:]))
        yield from itertools.islice(guesses, _GUESSES_PER_RANK)
        if not names:
            return


def _by_name(pattern: Function, inputs: object) -> Mapping[str, object]:
    names = list(pattern.parameters)
    if isinstance(inputs, Mapping):
        if unknown := [name for name in inputs if name not in names]:
            raise Error(f"there is an example for '{unknown[0]}', which the pattern does not take")
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [] if inputs is None else [inputs]
    if len(values) > len(names):
        raise Error(f"there are {len(values)} examples, but the pattern takes {len(names)}")
    return dict(zip(names, values, strict=False))


def _example(name: str, value: object) -> object:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise Error(f"the example for '{name}' is sparse or nested, which no graph can hold")
        order = None if value.is_contiguous() else value.dim_order()
        return Operand(tuple(value.shape), value.dtype, value.device, order, value.requires_grad)
    if isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
        return tuple(value)
    if value is None or isinstance(value, Operand | int | float | str | torch.dtype):
        return value
    raise Error(
        f"the example for '{name}' is a {type(value).__name__}, but each parameter must be "
        "one tensor, a number, a list of numbers, a string, a dtype or None"
    )
