"""Fake tensors with symbolic sizes, outside any compilation."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
)

NO_ANSWER = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    GuardOnDataDependentSymNode,
    NotImplementedError,
)
"""What a call on fake tensors raises when it needs their elements, or has no meta function."""


class SymbolicSizes:
    """A fake mode of its own, with a symbol for each name. Where code must know a symbol, it takes
    the example, and that is noted."""

    def __init__(self, examples: Mapping[str, int]) -> None:
        self._environment: Any = ShapeEnv(duck_shape=False, allow_dynamic_output_shape_ops=False)
        self.mode = fake_tensor.FakeTensorMode(shape_env=self._environment)
        self.symbols = {name: self._symbol(name, size) for name, size in examples.items()}

    def has_assumptions(self) -> bool:
        """Whether anything so far has held for the examples, but might not for other sizes."""
        return bool(self._environment.guards)

    def are_free(self) -> bool:
        """Whether no symbol has been taken for its example, or for another."""
        return not self._environment.replacements.keys() & self._environment.backed_var_to_val

    def _symbol(self, name: str, example: int) -> torch.SymInt:
        source = ConstantSource(name)
        symbol = self._environment.create_symbol(example, source, DimDynamic.DYNAMIC)
        return self._environment.create_symintnode(symbol, hint=example, source=source)  # type: ignore[no-any-return]
